#include "server/front/service.h"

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

// A call that may wait for workers. gRPC also cancels it when its deadline passes.
class PendingCall final : public grpc::ServerUnaryReactor, public Computation {
 public:
  PendingCall(Request request, const Backend& backend, grpc::ByteBuffer& response)
      : Computation(std::move(request), backend), response_(response) {}

  void OnCancel() override { Cancel(); }
  void OnDone() override { delete this; }

 private:
  void Answer(absl::StatusOr<worker::Result> result, bool from_store) override {
    const grpc::Status status = ToGrpc(result.status());
    if (result.ok()) response_ = Response(*std::move(result), from_store);
    Finish(status);
  }

  grpc::ByteBuffer& response_;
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
  return FinishNow(*context, ReadStoredPlan(Bytes(*request), backend_.results, *response));
}

grpc::ServerUnaryReactor* PlannerService::Answer(grpc::CallbackServerContext& context,
                                                 absl::StatusOr<Request> request,
                                                 grpc::ByteBuffer& response) {
  if (!request.ok()) return FinishNow(context, request.status());
  auto* call = new PendingCall(*std::move(request), backend_, response);
  call->Start();
  return call;
}

}  // namespace meshplan
