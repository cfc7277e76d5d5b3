// The store's tables, and their version.

#ifndef MESHPLAN_SERVER_STORE_SCHEMA_H_
#define MESHPLAN_SERVER_STORE_SCHEMA_H_

#include <string_view>

#include "absl/status/status.h"
#include "server/store/database.h"

namespace meshplan {

// The tenant of a server that authenticates nobody.
inline constexpr std::string_view kDefaultTenant = "default";

// Brings a database from any released version to this one, wholly or not at all.
absl::Status Migrate(Database& database);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_STORE_SCHEMA_H_
