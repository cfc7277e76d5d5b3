#ifndef MESHPLAN_SERVER_RPC_SECURITY_H_
#define MESHPLAN_SERVER_RPC_SECURITY_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace grpc {
class ChannelCredentials;
class ServerCredentials;
}  // namespace grpc

namespace meshplan {

// How one end of a connection is protected.
struct Security {
  // For mutual TLS, the paths of PEM files: all or none. The other end's certificate must be signed
  // by the authority.
  std::string certificate, key, authority;
  bool insecure = false;  // Without TLS, allows an address other than loopback or a Unix socket.
};

// `address` is "HOST:PORT" or "unix:PATH".
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsToListen(
    const std::string& address, const Security& security);
absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsToCall(
    const std::string& address, const Security& security);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_RPC_SECURITY_H_
