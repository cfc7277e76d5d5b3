// The store's tables, and their version.

#ifndef MESHPLAN_SERVER_STORE_SCHEMA_H_
#define MESHPLAN_SERVER_STORE_SCHEMA_H_

#include "absl/status/status.h"
#include "server/store/database.h"

namespace meshplan {

// Creates the tables in an empty database, wholly or not at all, and refuses a database whose
// schema has another version.
absl::Status EnsureSchema(Database& database);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_STORE_SCHEMA_H_
