#ifndef MESHPLAN_SERVER_BASE_RANDOM_NAME_H_
#define MESHPLAN_SERVER_BASE_RANDOM_NAME_H_

#include <openssl/rand.h>

#include <string>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"

namespace meshplan {

// 128 bits in hex, which nobody can guess and no other replica draws.
inline std::string RandomName() {
  std::string bytes(16, '\0');
  CHECK_EQ(RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size()), 1);
  return absl::BytesToHexString(bytes);
}

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_BASE_RANDOM_NAME_H_
