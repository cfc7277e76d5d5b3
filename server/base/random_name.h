// Names for operations, leases and the like.

#ifndef MESHPLAN_SERVER_BASE_RANDOM_NAME_H_
#define MESHPLAN_SERVER_BASE_RANDOM_NAME_H_

#include <unistd.h>

#include <string>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"

namespace meshplan {

// 128 bits in hex, which nobody can guess and no other replica draws.
inline std::string RandomName() {
  std::string bytes(16, '\0');
  PCHECK(getentropy(bytes.data(), bytes.size()) == 0);
  return absl::BytesToHexString(bytes);
}

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_BASE_RANDOM_NAME_H_
