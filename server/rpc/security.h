// TLS and credentials, for both ends of a connection.

#ifndef MESHPLAN_SERVER_RPC_SECURITY_H_
#define MESHPLAN_SERVER_RPC_SECURITY_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace grpc {
class AuthContext;
class ChannelCredentials;
class ServerCredentials;
class string_ref;
}  // namespace grpc

namespace meshplan {

// What a call shows of who makes it. Each may be empty.
struct Credentials {
  std::string token;        // From "authorization: Bearer TOKEN".
  std::string common_name;  // Of a certificate that the authority has signed.
};

using Metadata = std::multimap<grpc::string_ref, grpc::string_ref>;  // A call's headers.

// Empty if there is none.
std::string_view HeaderOf(const Metadata& metadata, const char* key);
Credentials CredentialsOf(const Metadata& metadata, const grpc::AuthContext* context);

// How one end of a connection is protected.
struct Security {
  // For TLS, the paths of PEM files. The other end's certificate must be signed by the authority.
  std::string certificate, key, authority;
  bool insecure = false;  // Without TLS, allows an address other than loopback or a Unix socket.
  // A server with a gate lets anyone connect, and needs no authority. Each call but a health check
  // must pass the gate before its request is read.
  std::function<absl::Status(std::string_view method, const Credentials&)> gate;
};

// `address` is "HOST:PORT" or "unix:PATH".
bool StaysOnThisMachine(const std::string& address);
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsToListen(
    const std::string& address, const Security& security);
absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsToCall(
    const std::string& address, const Security& security);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_RPC_SECURITY_H_
