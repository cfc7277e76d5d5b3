#include "server/store/schema.h"

#include "absl/strings/str_split.h"
#include "core/base/status.h"

namespace meshplan {
namespace {

constexpr int kVersion = 2;

// What is large has a table of its own, because SQLite rewrites a whole row to change a part. For
// the same reason `detail` is last: it reads a row only as far as it must. Times are as {now}.
constexpr std::string_view kTables = R"sql(
  CREATE TABLE records (
    id {serial},
    tenant TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL,
    subject TEXT NOT NULL,
    bytes BIGINT NOT NULL, created BIGINT NOT NULL, used BIGINT NOT NULL,
    UNIQUE (tenant, kind, key));
  CREATE INDEX records_by_age ON records (tenant, kind, id);
  CREATE INDEX records_by_subject ON records (tenant, kind, subject, id);
  CREATE INDEX records_by_use ON records (used, id);
  CREATE TABLE contents (
    record BIGINT PRIMARY KEY REFERENCES records ON DELETE CASCADE,
    summary_sha256 TEXT NOT NULL, detail_sha256 TEXT NOT NULL,
    summary {blob} NOT NULL, detail {blob} NOT NULL);
  CREATE TABLE labels (
    id {serial},
    record BIGINT NOT NULL REFERENCES records ON DELETE CASCADE,
    name TEXT NOT NULL, value TEXT NOT NULL,
    UNIQUE (name, value, record));
  CREATE INDEX labels_by_record ON labels (record, id);
  CREATE TABLE runs (
    id {serial},
    record BIGINT NOT NULL REFERENCES records ON DELETE CASCADE,
    name TEXT NOT NULL, report {blob} NOT NULL,
    UNIQUE (record, name));
  CREATE INDEX runs_by_record ON runs (record, id);

  CREATE TABLE jobs (
    id {serial},
    key TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL,
    bytes BIGINT NOT NULL DEFAULT 0, operations BIGINT NOT NULL DEFAULT 0,
    holder TEXT, leased_until BIGINT NOT NULL DEFAULT 0, progress {blob});
  CREATE TABLE requests (
    job TEXT PRIMARY KEY REFERENCES jobs (key) ON DELETE CASCADE,
    request {blob} NOT NULL);
  CREATE TABLE operations (
    id {serial},
    name TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, job TEXT NOT NULL,
    with_detail BIGINT NOT NULL, ended BIGINT, outcome {blob});
  CREATE INDEX operations_by_age ON operations (tenant, id);
  CREATE INDEX operations_by_end ON operations (ended, job);
  CREATE TABLE operation_labels (
    operation BIGINT NOT NULL REFERENCES operations ON DELETE CASCADE,
    name TEXT NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (operation, name));
)sql";

}  // namespace

absl::Status EnsureSchema(Database& database) {
  return database.Transact([&](Sql& sql) -> absl::Status {
    ASSIGN_OR_RETURN(const int found, database.LockVersion(sql));
    if (found == kVersion) return absl::OkStatus();
    if (found != 0) {
      return Invalid(found > kVersion ? "a newer" : "no released",
                     " meshplan wrote it: its schema has version ", found,
                     ", and this server reads version ", kVersion);
    }
    for (const std::string_view statement : absl::StrSplit(kTables, ';', absl::SkipWhitespace())) {
      RETURN_IF_ERROR(sql.Execute(statement), "cannot create its tables: ");
    }
    return database.SetVersion(sql, kVersion);
  });
}

}  // namespace meshplan
