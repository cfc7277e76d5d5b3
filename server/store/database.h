// The little of SQL that the store needs, behind one interface for SQLite and PostgreSQL. Values
// are always bound, and never become part of a statement.

#ifndef MESHPLAN_SERVER_STORE_DATABASE_H_
#define MESHPLAN_SERVER_STORE_DATABASE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/types/span.h"
#include "core/base/status.h"

namespace meshplan {

struct Blob {
  std::string_view bytes;
};

// Text is UTF-8 without NUL, since PostgreSQL takes no other.
using SqlValue = std::variant<int64_t, std::string_view, Blob>;

// Numbers come as decimal text, and NULL as empty text.
using Row = std::vector<std::string>;
using Rows = std::vector<Row>;

inline int64_t Number(std::string_view cell) {
  int64_t number = 0;
  return absl::SimpleAtoi(cell, &number) ? number : 0;
}

// Runs SQL that SQLite and PostgreSQL both understand, once these are replaced:
//
//     {now}          the database's clock, in milliseconds since 1970
//     {serial}       the type of a primary key that counts up, and is never used again
//     {blob}         the type of bytes
//     {skip_locked}  ends a SELECT that takes rows for this transaction, and waits for none
//
// A failure is UNAVAILABLE if it may pass, RESOURCE_EXHAUSTED if there is no room, and else
// INTERNAL.
class Sql {
 public:
  virtual ~Sql() = default;

  // One statement, with `values` as $1, $2 and so on. It never has a user's text in it.
  virtual absl::StatusOr<Rows> Query(std::string_view statement,
                                     absl::Span<const SqlValue> values = {}) = 0;

  absl::Status Execute(std::string_view statement, absl::Span<const SqlValue> values = {}) {
    return Query(statement, values).status();
  }

  // For a statement that always gives one row, with one number.
  absl::StatusOr<int64_t> QueryNumber(std::string_view statement,
                                      absl::Span<const SqlValue> values = {}) {
    ASSIGN_OR_RETURN(const Rows rows, Query(statement, values));
    return Number(rows.at(0).at(0));
  }
};

// Its own statements are each a transaction. Thread-safe.
class Database : public Sql {
 public:
  // Commits unless `body` fails. The body must use only the connection that it is given.
  virtual absl::Status Transact(absl::FunctionRef<absl::Status(Sql&)> body) = 0;

  // Whether other replicas may be using it.
  virtual bool is_shared() const = 0;

  // For `EnsureSchema`, inside a transaction. `LockVersion` makes other servers wait, gives 0 for
  // an empty database, and refuses another program's.
  virtual absl::StatusOr<int> LockVersion(Sql& sql) = 0;
  virtual absl::Status SetVersion(Sql& sql, int version) = 0;
};

// Both call `EnsureSchema`. With an empty path the database is in memory. Writes that would
// take it past `max_bytes` find no room.
absl::StatusOr<std::unique_ptr<Database>> OpenSqlite(const std::string& path, int64_t max_bytes);
absl::StatusOr<std::unique_ptr<Database>> OpenPostgres(const std::string& url);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_STORE_DATABASE_H_
