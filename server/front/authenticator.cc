#include "server/front/authenticator.h"

#include <openssl/crypto.h>

#include <fstream>
#include <sstream>

#include "core/base/status.h"
#include "server/base/sha256.h"

namespace meshplan {

absl::Status Authenticator::Load() {
  if (tokens_path_.empty()) return absl::OkStatus();
  const std::string context = absl::StrCat("cannot read the tokens in ", Quoted(tokens_path_));
  const std::ifstream file(tokens_path_, std::ios::binary);
  if (!file) return absl::ErrnoToStatus(errno, context);
  std::ostringstream text;
  text << file.rdbuf();
  ASSIGN_OR_RETURN(std::vector<Token> tokens, ParseTokens(text.view()), context, ": ");
  const std::scoped_lock lock(mutex_);
  tokens_ = std::move(tokens);
  return absl::OkStatus();
}

absl::StatusOr<Caller> Authenticator::Identify(const Credentials& proof) const {
  if (is_open()) return Caller{.tenant = "default"};
  if (!proof.token.empty()) {
    // The time depends neither on the length of a token, nor on how much of it is right.
    const std::string sha256 = Sha256(proof.token);
    const Token* match = nullptr;
    const std::scoped_lock lock(mutex_);
    for (const Token& token : tokens_) {
      if (CRYPTO_memcmp(token.sha256.data(), sha256.data(), sha256.size()) == 0) match = &token;
    }
    if (match == nullptr) return absl::UnauthenticatedError("the server does not know this token");
    return Caller{match->tenant, sha256};
  }
  if (!takes_certificates_ || proof.common_name.empty()) {
    return absl::UnauthenticatedError(absl::StrCat(
        "the call needs ", tokens_path_.empty() ? "" : "the header \"authorization: Bearer TOKEN\"",
        !tokens_path_.empty() && takes_certificates_ ? ", or " : "",
        takes_certificates_ ? "a client certificate with a common name" : ""));
  }
  if (IsTenantName(proof.common_name)) return Caller{proof.common_name, proof.common_name};
  return absl::UnauthenticatedError(absl::StrCat(
      "the certificate's common name ", Quoted(proof.common_name), " is no tenant's name"));
}

}  // namespace meshplan
