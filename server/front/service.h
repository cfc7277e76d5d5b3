#ifndef MESHPLAN_SERVER_FRONT_SERVICE_H_
#define MESHPLAN_SERVER_FRONT_SERVICE_H_

#include "meshplan/v1/planner.grpc.pb.h"
#include "server/front/request.h"
#include "server/front/results.h"
#include "server/front/worker_pool.h"

namespace meshplan {

// meshplan.v1.Planner. Its methods take bytes, so that limits apply before a request is parsed.
class PlannerService final
    : public v1::Planner::WithRawCallbackMethod_Analyze<v1::Planner::WithRawCallbackMethod_Plan<
          v1::Planner::WithRawCallbackMethod_GetPlan<v1::Planner::Service>>> {
 public:
  PlannerService(const RequestLimits& limits, Results& results, WorkerPool& pool)
      : limits_(limits), results_(results), pool_(pool) {}

  grpc::ServerUnaryReactor* Analyze(grpc::CallbackServerContext* context,
                                    const grpc::ByteBuffer* request,
                                    grpc::ByteBuffer* response) override;
  grpc::ServerUnaryReactor* Plan(grpc::CallbackServerContext* context,
                                 const grpc::ByteBuffer* request,
                                 grpc::ByteBuffer* response) override;
  grpc::ServerUnaryReactor* GetPlan(grpc::CallbackServerContext* context,
                                    const grpc::ByteBuffer* request,
                                    grpc::ByteBuffer* response) override;

 private:
  // From the store if it can, else from a worker.
  grpc::ServerUnaryReactor* Answer(grpc::CallbackServerContext& context,
                                   absl::StatusOr<Request> request, grpc::ByteBuffer& response);

  const RequestLimits limits_;
  Results& results_;
  WorkerPool& pool_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_SERVICE_H_
