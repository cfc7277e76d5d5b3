#include <sqlite3.h>

#include <algorithm>
#include <initializer_list>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/synchronization/mutex.h"
#include "core/graph/status.h"
#include "server/front/store.h"
#include "server/rpc/sha256.h"

namespace meshplan {
namespace {

constexpr int64_t kApplicationId = 0x4d504c4e;  // "MPLN"
constexpr int64_t kSchemaVersion = 1;

// `detail` is last, because SQLite reads a row only as far as it must.
constexpr std::string_view kSchema = R"sql(CREATE TABLE results (
  kind TEXT NOT NULL,
  key TEXT NOT NULL,
  summary_sha256 TEXT NOT NULL,
  detail_sha256 TEXT NOT NULL,
  summary BLOB NOT NULL,
  detail BLOB NOT NULL,
  PRIMARY KEY (kind, key)))sql";

// It keeps SQLite's rollback journal: writes are rare, and a write-ahead log fails on NFS.
class SqliteStore final : public Store {
 public:
  ~SqliteStore() override { sqlite3_close(db_); }

  absl::Status Open(const std::string& path, int64_t max_bytes) {
    const absl::MutexLock lock(mutex_);
    if (sqlite3_open(path.empty() ? ":memory:" : path.c_str(), &db_) != SQLITE_OK) return Error();
    sqlite3_busy_timeout(db_, /*ms=*/5000);
    RETURN_IF_ERROR(Execute("BEGIN IMMEDIATE").status());
    RETURN_IF_ERROR(CreateOrCheckSchema());
    RETURN_IF_ERROR(Execute("COMMIT").status());
    ASSIGN_OR_RETURN(const int64_t page_bytes, Number("PRAGMA page_size"));
    const int64_t pages = std::max<int64_t>(max_bytes / page_bytes, 1);
    return Execute(absl::StrCat("PRAGMA max_page_count = ", pages)).status();
  }

  absl::StatusOr<Record> Get(std::string_view kind, std::string_view key,
                             bool with_detail) override {
    const absl::MutexLock lock(mutex_);
    ASSIGN_OR_RETURN(Row row, Execute(absl::StrCat("SELECT summary_sha256, summary",
                                                   with_detail ? ", detail_sha256, detail" : "",
                                                   " FROM results WHERE kind = ? AND key = ?"),
                                      {kind, key}));
    if (row.empty()) return absl::NotFoundError("no such record");
    if (row[0] == Sha256(row[1]) && (!with_detail || row[2] == Sha256(row[3]))) {
      return Record{std::move(row[1]), with_detail ? std::move(row[3]) : ""};
    }
    LOG(WARNING) << "dropping the corrupt " << kind << " " << key;
    RETURN_IF_ERROR(
        Execute("DELETE FROM results WHERE kind = ? AND key = ?", {kind, key}).status());
    return absl::NotFoundError("the record was corrupt");
  }

  absl::StatusOr<std::vector<std::string>> List(std::string_view kind, std::string_view prefix,
                                                int limit) override {
    const absl::MutexLock lock(mutex_);
    ASSIGN_OR_RETURN(
        Row keys,
        Execute(
            absl::StrCat(
                "SELECT key FROM results WHERE kind = ?1 AND key >= ?2 AND key < ?2 || char(127)",
                " ORDER BY rowid DESC LIMIT ", limit),
            {kind, prefix}));
    std::ranges::reverse(keys);
    return keys;
  }

  absl::Status Put(std::string_view kind, std::string_view key, const Record& record) override {
    const std::string summary_sha256 = Sha256(record.summary),
                      detail_sha256 = Sha256(record.detail);
    const absl::MutexLock lock(mutex_);
    return Execute("INSERT INTO results VALUES (?, ?, ?, ?, CAST(? AS BLOB), CAST(? AS BLOB))",
                   {kind, key, summary_sha256, detail_sha256, record.summary, record.detail})
        .status();
  }

 private:
  using Row = std::vector<std::string>;

  absl::Status CreateOrCheckSchema() {
    ASSIGN_OR_RETURN(const int64_t tables, Number("SELECT count(*) FROM sqlite_schema"));
    if (tables == 0) {
      RETURN_IF_ERROR(Execute(kSchema).status());
      RETURN_IF_ERROR(Execute(absl::StrCat("PRAGMA application_id = ", kApplicationId)).status());
      return Execute(absl::StrCat("PRAGMA user_version = ", kSchemaVersion)).status();
    }
    ASSIGN_OR_RETURN(const int64_t application, Number("PRAGMA application_id"));
    if (application != kApplicationId) return Invalid("it is another program's database");
    ASSIGN_OR_RETURN(const int64_t version, Number("PRAGMA user_version"));
    if (version <= kSchemaVersion) return absl::OkStatus();
    return Invalid("a newer meshplan wrote it: its schema has version ", version,
                   ", and this server reads version ", kSchemaVersion);
  }

  // Returns the rows of the result, joined into one.
  absl::StatusOr<Row> Execute(std::string_view sql,
                              std::initializer_list<std::string_view> values = {}) {
    sqlite3_stmt* statement = nullptr;
    if (sqlite3_prepare_v2(db_, sql.data(), sql.size(), &statement, nullptr) != SQLITE_OK) {
      return Error();
    }
    const std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_finalize)> owner(statement,
                                                                           sqlite3_finalize);
    for (int index = 0; std::string_view value : values) {
      if (sqlite3_bind_text64(statement, ++index, value.empty() ? "" : value.data(), value.size(),
                              SQLITE_STATIC, SQLITE_UTF8) != SQLITE_OK) {
        return Error();
      }
    }
    Row row;
    for (int code = 0; (code = sqlite3_step(statement)) != SQLITE_DONE;) {
      if (code != SQLITE_ROW) return Error();
      for (int column = 0; column < sqlite3_data_count(statement); ++column) {
        const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement, column));
        row.emplace_back(bytes != nullptr ? bytes : "", sqlite3_column_bytes(statement, column));
      }
    }
    return row;
  }

  absl::StatusOr<int64_t> Number(std::string_view sql) {
    ASSIGN_OR_RETURN(const Row row, Execute(sql));
    int64_t number = 0;
    if (!row.empty() && absl::SimpleAtoi(row[0], &number)) return number;
    return absl::InternalError(absl::StrCat(sql, " gave no number"));
  }

  absl::Status Error() const {
    const bool exists = sqlite3_extended_errcode(db_) == SQLITE_CONSTRAINT_PRIMARYKEY;
    return {exists ? absl::StatusCode::kAlreadyExists : absl::StatusCode::kUnavailable,
            sqlite3_errmsg(db_)};
  }

  absl::Mutex mutex_;  // Guards `db_` and its last error.
  sqlite3* db_ = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenSqliteStore(const std::string& path, int64_t max_bytes) {
  // The message leaves the URL out, as it may hold a password.
  if (absl::StrContains(path, "://")) return Invalid("the store must be a SQLite file, not a URL");
  auto store = std::make_unique<SqliteStore>();
  RETURN_IF_ERROR(store->Open(path, max_bytes), "cannot open the store ", Quoted(path), ": ");
  return store;
}

}  // namespace meshplan
