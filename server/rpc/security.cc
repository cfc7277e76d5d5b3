#include "server/rpc/security.h"

#include <arpa/inet.h>

#include <fstream>
#include <optional>
#include <span>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "core/base/status.h"
#include "grpc/credentials.h"
#include "grpcpp/security/auth_metadata_processor.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/support/slice.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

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
    return Invalid("it is not loopback, and calls are not encrypted; use TLS, or pass --insecure");
  }
  grpc::SslCredentialsOptions tls;
  ASSIGN_OR_RETURN(tls.pem_cert_chain, ReadPem("certificate", security.certificate, "CERTIFICATE"));
  ASSIGN_OR_RETURN(tls.pem_private_key, ReadPem("key", security.key, "PRIVATE KEY"));
  if (security.gate && security.authority.empty()) return tls;
  ASSIGN_OR_RETURN(tls.pem_root_certs, ReadPem("authority", security.authority, "CERTIFICATE"));
  return tls;
}

// gRPC reads the files again each second, and keeps what it has while they do not go together.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> RenewingCredentials(
    const Security& security) {
  namespace tls = grpc::experimental;
  const auto files = std::make_shared<tls::FileWatcherCertificateProvider>(
      security.key, security.certificate, security.authority, /*refresh_interval_sec=*/1);
  if (const absl::Status valid = files->ValidateCredentials(); !valid.ok()) {
    return Invalid("cannot use the TLS files: ", valid.message());
  }
  ASSIGN_OR_RETURN(auto options, tls::TlsServerCredentialsOptions::Create(files));
  if (!security.authority.empty()) {
    options.set_root_certificate_provider(files);
    options.set_cert_request_type(security.gate
                                      ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY
                                      : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(options);
}

class Gate final : public grpc::AuthMetadataProcessor {
 public:
  explicit Gate(const Security& security) : check_(security.gate) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext* context, OutputMetadata*,
                       OutputMetadata*) override {
    const std::string_view method = HeaderOf(metadata, ":path");
    if (method.starts_with("/grpc.health.v1.Health/")) return grpc::Status::OK;
    return ToGrpc(check_(method, CredentialsOf(metadata, context)));
  }

 private:
  const decltype(Security::gate) check_;
};

// `grpc::InsecureServerCredentials` are the same, but refuse a processor.
class Plaintext final : public grpc::ServerCredentials {
 public:
  Plaintext() : ServerCredentials(grpc_insecure_server_credentials_create()) {}

  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>& gate) override {
    const auto destroy = [](void* state) { delete static_cast<Processor*>(state); };
    grpc_server_credentials_set_auth_metadata_processor(c_creds(),
                                                        {Process, destroy, new Processor(gate)});
  }

 private:
  using Processor = std::shared_ptr<grpc::AuthMetadataProcessor>;

  static void Process(void* state, grpc_auth_context*, const grpc_metadata* entries, size_t count,
                      grpc_process_auth_metadata_done_cb done, void* call) {
    grpc::AuthMetadataProcessor::InputMetadata metadata;
    for (const grpc_metadata& entry : std::span(entries, count)) {
      metadata.emplace(grpc::StringRefFromSlice(&entry.key),
                       grpc::StringRefFromSlice(&entry.value));
    }
    const grpc::Status status =
        (*static_cast<Processor*>(state))->Process(metadata, nullptr, nullptr, nullptr);
    done(call, nullptr, 0, nullptr, 0, static_cast<grpc_status_code>(status.error_code()),
         status.error_message().c_str());
  }
};

}  // namespace

std::string_view HeaderOf(const Metadata& metadata, const char* key) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) return "";
  return {found->second.data(), found->second.size()};
}

Credentials CredentialsOf(const Metadata& metadata, const grpc::AuthContext* context) {
  constexpr std::string_view kScheme = "bearer ";
  Credentials proof;
  if (const auto value = HeaderOf(metadata, "authorization");
      absl::StartsWithIgnoreCase(value, kScheme)) {
    proof.token = absl::StripAsciiWhitespace(value.substr(kScheme.size()));
  }
  if (context == nullptr) return proof;
  for (const grpc::string_ref& name : context->FindPropertyValues("x509_common_name")) {
    proof.common_name.assign(name.data(), name.size());
  }
  return proof;
}

bool StaysOnThisMachine(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr number{};
  return address.starts_with("unix:") || host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &number) == 1 &&
          ntohl(number.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET);
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsToListen(
    const std::string& address, const Security& security) {
  ASSIGN_OR_RETURN(const auto tls, ReadTls(address, security));
  std::shared_ptr<grpc::ServerCredentials> credentials = std::make_shared<Plaintext>();
  if (tls) {
    ASSIGN_OR_RETURN(credentials, RenewingCredentials(security));
  }
  if (security.gate) credentials->SetAuthMetadataProcessor(std::make_shared<Gate>(security));
  return credentials;
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsToCall(
    const std::string& address, const Security& security) {
  ASSIGN_OR_RETURN(const auto tls, ReadTls(address, security));
  return tls ? grpc::SslCredentials(*tls) : grpc::InsecureChannelCredentials();
}

}  // namespace meshplan
