// Finds a caller's tenant from its token or its certificate.

#ifndef MESHPLAN_SERVER_FRONT_AUTHENTICATOR_H_
#define MESHPLAN_SERVER_FRONT_AUTHENTICATOR_H_

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/front/tokens.h"
#include "server/jobs/admission.h"
#include "server/rpc/security.h"

namespace meshplan {

// Says who a caller is. Thread-safe.
class Authenticator {
 public:
  // With neither a file of tokens nor certificates, everyone is the tenant "default".
  Authenticator(std::string tokens_path, bool takes_certificates)
      : tokens_path_(std::move(tokens_path)), takes_certificates_(takes_certificates) {}

  bool is_open() const { return tokens_path_.empty() && !takes_certificates_; }

  // Reads the file again. If that fails, the tokens stay as they were.
  absl::Status Load();

  // Else UNAUTHENTICATED. A token counts before a certificate.
  absl::StatusOr<Caller> Identify(const Credentials& proof) const;

 private:
  const std::string tokens_path_;
  const bool takes_certificates_;
  mutable std::mutex mutex_;
  std::vector<Token> tokens_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_AUTHENTICATOR_H_
