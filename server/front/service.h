#ifndef MESHPLAN_SERVER_FRONT_SERVICE_H_
#define MESHPLAN_SERVER_FRONT_SERVICE_H_

#include "meshplan/v1/planner.grpc.pb.h"
#include "server/front/computation.h"
#include "server/front/request.h"

namespace meshplan {

// meshplan.v1.Planner. Its methods take bytes, so that limits apply before a request is parsed.
class PlannerService final
    : public v1::Planner::WithRawCallbackMethod_Analyze<v1::Planner::WithRawCallbackMethod_Plan<
          v1::Planner::WithRawCallbackMethod_GetPlan<v1::Planner::Service>>> {
 public:
  PlannerService(const RequestLimits& limits, const Backend& backend)
      : limits_(limits), backend_(backend) {}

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
  grpc::ServerUnaryReactor* Answer(grpc::CallbackServerContext& context,
                                   absl::StatusOr<Request> request, grpc::ByteBuffer& response);

  const RequestLimits limits_;
  const Backend backend_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_SERVICE_H_
