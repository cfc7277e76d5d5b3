// Between `absl::Status` and gRPC's, with the details that a caller can act on.

#ifndef MESHPLAN_SERVER_RPC_STATUS_H_
#define MESHPLAN_SERVER_RPC_STATUS_H_

#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "google/protobuf/message_lite.h"

namespace google::rpc {
class Status;
}
namespace grpc {
class Status;
}

namespace meshplan {

// Adds a message that reaches the caller among the details of a google.rpc.Status.
absl::Status WithDetail(absl::Status status, const google::protobuf::MessageLite& detail);

// RESOURCE_EXHAUSTED with `RetryInfo`.
absl::Status Busy(std::string_view message, absl::Duration retry_delay);
// NOT_FOUND with `ResourceInfo`, for a "plan", "graph" or "operation".
absl::Status Missing(std::string_view type, std::string_view name);
// Gives an INVALID_ARGUMENT a `BadRequest` that names the request's field.
absl::Status InField(std::string_view field, absl::Status status);

// The one place where a status becomes a gRPC error, and its inverse. All keep details.
google::rpc::Status ToProto(const absl::Status& status);
grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_RPC_STATUS_H_
