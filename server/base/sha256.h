// The hash by which requests, graphs and tokens are known.

#ifndef MESHPLAN_SERVER_BASE_SHA256_H_
#define MESHPLAN_SERVER_BASE_SHA256_H_

#include <openssl/sha.h>

#include <string>
#include <string_view>

#include "absl/strings/escaping.h"

namespace meshplan {

// In hex.
inline std::string Sha256(std::string_view bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return absl::BytesToHexString(digest);
}

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_BASE_SHA256_H_
