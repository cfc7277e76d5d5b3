#ifndef MESHPLAN_SERVER_RPC_STATUS_H_
#define MESHPLAN_SERVER_RPC_STATUS_H_

#include "absl/status/status.h"
#include "google/protobuf/message_lite.h"
#include "grpcpp/support/status.h"

namespace meshplan {

// Adds a message that reaches the caller among the details of a google.rpc.Status.
absl::Status WithDetail(absl::Status status, const google::protobuf::MessageLite& detail);

// The one place where a status becomes a gRPC error, and its inverse. Both keep details.
grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_RPC_STATUS_H_
