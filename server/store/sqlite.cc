#include <sqlite3.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/overload.h"
#include "absl/strings/str_replace.h"
#include "core/base/status.h"
#include "server/store/database.h"
#include "server/store/schema.h"

namespace meshplan {
namespace {

constexpr int64_t kApplicationId = 0x4d504c4e;  // "MPLN"

std::string ForSqlite(std::string_view statement) {
  return absl::StrReplaceAll(statement, {{"$", "?"},
                                         {"{now}", "CAST(unixepoch('subsec') * 1000 AS INTEGER)"},
                                         {"{serial}", "INTEGER PRIMARY KEY AUTOINCREMENT"},
                                         {"{blob}", "BLOB"},
                                         {"{skip_locked}", ""}});
}

int Bind(sqlite3_stmt* statement, int index, const SqlValue& value) {
  // A null pointer would bind NULL.
  const auto data = [](std::string_view text) { return text.empty() ? "" : text.data(); };
  return std::visit(
      absl::Overload{[&](int64_t number) { return sqlite3_bind_int64(statement, index, number); },
                     [&](std::string_view text) {
                       return sqlite3_bind_text64(statement, index, data(text), text.size(),
                                                  SQLITE_STATIC, SQLITE_UTF8);
                     },
                     [&](Blob blob) {
                       return sqlite3_bind_blob64(statement, index, data(blob.bytes),
                                                  blob.bytes.size(), SQLITE_STATIC);
                     }},
      value);
}

// One connection, which threads take turns on. It keeps SQLite's rollback journal, because a
// write-ahead log fails on NFS.
class Sqlite final : public Database {
 public:
  ~Sqlite() override {
    for (const auto& [text, statement] : prepared_) sqlite3_finalize(statement);
    sqlite3_close(db_);
  }

  absl::Status Open(const std::string& path, int64_t max_bytes) {
    if (sqlite3_open(path.empty() ? ":memory:" : path.c_str(), &db_) != SQLITE_OK) return Error();
    sqlite3_busy_timeout(db_, /*ms=*/5000);
    RETURN_IF_ERROR(Execute("PRAGMA foreign_keys = ON"));
    RETURN_IF_ERROR(EnsureSchema(*this));
    ASSIGN_OR_RETURN(const int64_t page_bytes, QueryNumber("PRAGMA page_size"));
    const int64_t pages = std::max<int64_t>(max_bytes / page_bytes, 1);
    return Execute(absl::StrCat("PRAGMA max_page_count = ", pages));
  }

  absl::StatusOr<Rows> Query(std::string_view text, absl::Span<const SqlValue> values) override {
    const std::scoped_lock lock(mutex_);
    sqlite3_stmt*& statement = prepared_[text];
    if (statement == nullptr &&
        sqlite3_prepare_v2(db_, ForSqlite(text).c_str(), -1, &statement, nullptr) != SQLITE_OK) {
      return Error();
    }
    const absl::Cleanup reset = [&] { sqlite3_reset(statement); };
    for (int index = 0; const SqlValue& value : values) {
      if (Bind(statement, ++index, value) != SQLITE_OK) return Error();
    }
    Rows rows;
    for (int code = 0; (code = sqlite3_step(statement)) != SQLITE_DONE;) {
      if (code != SQLITE_ROW) return Error();
      Row& row = rows.emplace_back();
      for (int column = 0; column < sqlite3_data_count(statement); ++column) {
        const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement, column));
        row.emplace_back(bytes != nullptr ? bytes : "", sqlite3_column_bytes(statement, column));
      }
    }
    return rows;
  }

  absl::Status Transact(absl::FunctionRef<absl::Status(Sql&)> body) override {
    const std::scoped_lock lock(mutex_);
    RETURN_IF_ERROR(Execute("BEGIN IMMEDIATE"));
    absl::Status status = body(*this);
    if (status.ok()) status = Execute("COMMIT");
    // After some failures it has rolled back already.
    if (!status.ok()) Execute("ROLLBACK").IgnoreError();
    return status;
  }

  bool is_shared() const override { return false; }

  absl::StatusOr<int> LockVersion(Sql& sql) override {
    ASSIGN_OR_RETURN(const int64_t tables, sql.QueryNumber("SELECT count(*) FROM sqlite_schema"));
    if (tables == 0) return 0;
    ASSIGN_OR_RETURN(const int64_t application, sql.QueryNumber("PRAGMA application_id"));
    if (application != kApplicationId) return Invalid("it is another program's database");
    return sql.QueryNumber("PRAGMA user_version");
  }

  absl::Status SetVersion(Sql& sql, int version) override {
    RETURN_IF_ERROR(sql.Execute(absl::StrCat("PRAGMA application_id = ", kApplicationId)));
    return sql.Execute(absl::StrCat("PRAGMA user_version = ", version));
  }

 private:
  absl::Status Error() const {
    const bool is_full = sqlite3_errcode(db_) == SQLITE_FULL;
    return {is_full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
            sqlite3_errmsg(db_)};
  }

  std::recursive_mutex mutex_;  // Held for a statement, and for a transaction with all of its own.
  sqlite3* db_ = nullptr;
  absl::flat_hash_map<std::string, sqlite3_stmt*> prepared_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Database>> OpenSqlite(const std::string& path, int64_t max_bytes) {
  auto database = std::make_unique<Sqlite>();
  RETURN_IF_ERROR(database->Open(path, max_bytes), "cannot open the store ", Quoted(path), ": ");
  return database;
}

}  // namespace meshplan
