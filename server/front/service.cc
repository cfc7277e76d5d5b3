#include "server/front/service.h"

#include <optional>
#include <string>
#include <utility>

#include "core/graph/status.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

std::string Bytes(const grpc::ByteBuffer& buffer) {
  grpc::Slice slice;
  if (!buffer.DumpToSingleSlice(&slice).ok()) return "";
  return {slice.begin(), slice.end()};
}

grpc::ByteBuffer Buffer(const google::protobuf::MessageLite& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

grpc::ByteBuffer Response(worker::Result result, bool from_store) {
  if (result.has_analysis()) {
    v1::AnalyzeResponse response;
    response.set_allocated_analysis(result.release_analysis());
    response.set_from_store(from_store);
    return Buffer(response);
  }
  v1::PlanResponse response;
  response.set_allocated_plan(result.release_plan());
  response.set_from_store(from_store);
  return Buffer(response);
}

absl::Status ReadStoredPlan(std::string_view bytes, Results& results, grpc::ByteBuffer& buffer) {
  v1::GetPlanRequest request;
  RETURN_IF_ERROR(Parse(bytes, request));
  if (request.id().empty()) return Invalid("id is missing");
  ASSIGN_OR_RETURN(const bool with_program, WithProgram(request.view()));
  v1::GetPlanResponse response;
  ASSIGN_OR_RETURN(*response.mutable_plan(), results.GetPlan(request.id(), with_program));
  buffer = Buffer(response);
  return absl::OkStatus();
}

grpc::ServerUnaryReactor* FinishNow(grpc::CallbackServerContext& context,
                                    const absl::Status& status) {
  grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
  reactor->Finish(ToGrpc(status));
  return reactor;
}

// A call that waits for a worker. gRPC also cancels it when its deadline passes.
class QueuedCall final : public grpc::ServerUnaryReactor, public Task {
 public:
  QueuedCall(Request request, grpc::ByteBuffer& response, Results& results, WorkerPool& pool)
      : request_(std::move(request)), response_(response), results_(results), pool_(pool) {}

  const Request& request() const override { return request_; }

  void Complete(absl::StatusOr<worker::Result> result) override {
    const grpc::Status status = ToGrpc(result.status());
    if (result.ok()) response_ = Response(results_.Keep(request_, *std::move(result)), false);
    Finish(status);
  }

  void OnCancel() override { pool_.Cancel(*this); }
  void OnDone() override { delete this; }

 private:
  const Request request_;
  grpc::ByteBuffer& response_;
  Results& results_;
  WorkerPool& pool_;
};

}  // namespace

grpc::ServerUnaryReactor* PlannerService::Analyze(grpc::CallbackServerContext* context,
                                                  const grpc::ByteBuffer* request,
                                                  grpc::ByteBuffer* response) {
  return Answer(*context, ReadAnalyzeRequest(Bytes(*request), limits_), *response);
}

grpc::ServerUnaryReactor* PlannerService::Plan(grpc::CallbackServerContext* context,
                                               const grpc::ByteBuffer* request,
                                               grpc::ByteBuffer* response) {
  return Answer(*context, ReadPlanRequest(Bytes(*request), limits_), *response);
}

grpc::ServerUnaryReactor* PlannerService::GetPlan(grpc::CallbackServerContext* context,
                                                  const grpc::ByteBuffer* request,
                                                  grpc::ByteBuffer* response) {
  return FinishNow(*context, ReadStoredPlan(Bytes(*request), results_, *response));
}

grpc::ServerUnaryReactor* PlannerService::Answer(grpc::CallbackServerContext& context,
                                                 absl::StatusOr<Request> request,
                                                 grpc::ByteBuffer& response) {
  if (!request.ok()) return FinishNow(context, request.status());
  if (std::optional<worker::Result> stored = results_.Find(*request)) {
    response = Response(*std::move(stored), true);
    return FinishNow(context, absl::OkStatus());
  }
  auto* call = new QueuedCall(*std::move(request), response, results_, pool_);
  pool_.Submit(*call);
  return call;
}

}  // namespace meshplan
