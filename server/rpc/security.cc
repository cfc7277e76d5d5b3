#include "server/rpc/security.h"

#include <arpa/inet.h>

#include <fstream>
#include <optional>
#include <sstream>

#include "absl/strings/match.h"
#include "core/graph/status.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/security/server_credentials.h"

namespace meshplan {
namespace {

bool StaysOnThisMachine(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr number{};
  return address.starts_with("unix:") || host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &number) == 1 &&
          ntohl(number.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET);
}

absl::StatusOr<std::string> ReadPem(std::string_view role, const std::string& path,
                                    std::string_view label) {
  if (path.empty()) {
    return Invalid("TLS needs a certificate, a key and an authority, but has no ", role);
  }
  std::ostringstream text;
  if (!(text << std::ifstream(path).rdbuf())) {
    return Invalid("cannot read the TLS ", role, " ", Quoted(path));
  }
  if (!absl::StrContains(text.view(), absl::StrCat(label, "-----"))) {
    return Invalid("the TLS ", role, " ", Quoted(path), " has no ", label, " in PEM format");
  }
  return text.str();
}

// Nothing for a connection without TLS.
absl::StatusOr<std::optional<grpc::SslCredentialsOptions>> ReadTls(const std::string& address,
                                                                   const Security& security) {
  if (security.certificate.empty() && security.key.empty() && security.authority.empty()) {
    if (security.insecure || StaysOnThisMachine(address)) return std::nullopt;
    return Invalid("it is not loopback, and calls are neither encrypted nor authenticated; ",
                   "pass --insecure to allow that");
  }
  grpc::SslCredentialsOptions tls;
  ASSIGN_OR_RETURN(tls.pem_cert_chain, ReadPem("certificate", security.certificate, "CERTIFICATE"));
  ASSIGN_OR_RETURN(tls.pem_private_key, ReadPem("key", security.key, "PRIVATE KEY"));
  ASSIGN_OR_RETURN(tls.pem_root_certs, ReadPem("authority", security.authority, "CERTIFICATE"));
  return tls;
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsToListen(
    const std::string& address, const Security& security) {
  ASSIGN_OR_RETURN(const auto tls, ReadTls(address, security));
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls->pem_root_certs;
  options.pem_key_cert_pairs = {{tls->pem_private_key, tls->pem_cert_chain}};
  return grpc::SslServerCredentials(options);
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsToCall(
    const std::string& address, const Security& security) {
  ASSIGN_OR_RETURN(const auto tls, ReadTls(address, security));
  return tls ? grpc::SslCredentials(*tls) : grpc::InsecureChannelCredentials();
}

}  // namespace meshplan
