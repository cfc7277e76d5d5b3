#ifndef MESHPLAN_SERVER_FRONT_STORE_H_
#define MESHPLAN_SERVER_FRONT_STORE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace meshplan {

// A result in two parts, so that the small one can be read without the large one.
struct Record {
  std::string summary;
  std::string detail;
};

// Keeps records that never change, by kind and key. Thread-safe.
class Store {
 public:
  virtual ~Store() = default;

  // NOT_FOUND if there is none. A corrupt record is dropped, and so is not found either.
  virtual absl::StatusOr<Record> Get(std::string_view kind, std::string_view key,
                                     bool with_detail) = 0;

  // The keys that start with `prefix`: the newest `limit` of them, oldest first. Keys are ASCII.
  virtual absl::StatusOr<std::vector<std::string>> List(std::string_view kind,
                                                        std::string_view prefix, int limit) = 0;

  // The first record for a key stays: a later one is ALREADY_EXISTS.
  virtual absl::Status Put(std::string_view kind, std::string_view key, const Record& record) = 0;
};

// Opens or creates a SQLite file. With an empty path the store is in memory. Writes that would
// take it past `max_bytes` fail.
absl::StatusOr<std::unique_ptr<Store>> OpenSqliteStore(const std::string& path, int64_t max_bytes);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_STORE_H_
