#include "server/store/schema.h"

#include <iterator>

#include "absl/strings/str_split.h"
#include "core/graph/status.h"
#include "meshplan/v1/plan.pb.h"

namespace meshplan {
namespace {

absl::Status ExecuteAll(Sql& sql, std::string_view script) {
  for (const std::string_view statement : absl::StrSplit(script, ';', absl::SkipWhitespace())) {
    RETURN_IF_ERROR(sql.Execute(statement));
  }
  return absl::OkStatus();
}

absl::Status ToVersion1(Sql& sql) {
  return sql.Execute(R"sql(
    CREATE TABLE results (
      kind TEXT NOT NULL, key TEXT NOT NULL,
      summary_sha256 TEXT NOT NULL, detail_sha256 TEXT NOT NULL,
      summary {blob} NOT NULL, detail {blob} NOT NULL,
      PRIMARY KEY (kind, key)))sql");
}

// What is large has a table of its own, because SQLite rewrites a whole row to change a part. For
// the same reason `detail` is last: it reads a row only as far as it must. Times are as {now}.
constexpr std::string_view kTablesOfVersion2 = R"sql(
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

// Only SQLite has rows of version 1. A measurement's key there starts with its device's SHA-256.
absl::Status MoveResults(Sql& sql) {
  RETURN_IF_ERROR(sql.Execute(R"sql(
    INSERT INTO records
    SELECT rowid, $1, kind, key, CASE kind WHEN 'measurement' THEN substr(key, 1, 64) ELSE '' END,
           length(summary) + length(detail), {now}, {now}
    FROM results)sql",
                              {kDefaultTenant}));
  RETURN_IF_ERROR(sql.Execute(R"sql(
    INSERT INTO contents
    SELECT rowid, summary_sha256, detail_sha256, summary, detail FROM results)sql"));
  ASSIGN_OR_RETURN(const Rows plans,
                   sql.Query("SELECT rowid, summary FROM results WHERE kind = 'plan'"));
  for (const Row& row : plans) {
    v1::Plan plan;
    if (!plan.ParseFromString(row[1])) continue;  // Reading it will find it corrupt.
    RETURN_IF_ERROR(sql.Execute("UPDATE records SET subject = $1 WHERE id = $2",
                                {plan.graph_fingerprint(), Number(row[0])}));
  }
  return absl::OkStatus();
}

absl::Status ToVersion2(Sql& sql) {
  RETURN_IF_ERROR(ExecuteAll(sql, kTablesOfVersion2));
  ASSIGN_OR_RETURN(const Rows any, sql.Query("SELECT 1 FROM results LIMIT 1"));
  if (!any.empty()) RETURN_IF_ERROR(MoveResults(sql));
  return sql.Execute("DROP TABLE results");
}

// A new database takes every step too. A step that has been released never changes.
constexpr absl::Status (*kSteps[])(Sql&) = {ToVersion1, ToVersion2};
constexpr int kVersion = std::size(kSteps);

}  // namespace

absl::Status Migrate(Database& database) {
  return database.Transact([&](Sql& sql) -> absl::Status {
    ASSIGN_OR_RETURN(const int found, database.LockVersion(sql));
    if (found == kVersion) return absl::OkStatus();
    if (found > kVersion || found < 0) {
      return Invalid("a newer meshplan wrote it: its schema has version ", found,
                     ", and this server reads version ", kVersion);
    }
    for (int version = found; version < kVersion; ++version) {
      RETURN_IF_ERROR(kSteps[version](sql), "cannot migrate it to version ", version + 1, ": ");
    }
    return database.SetVersion(sql, kVersion);
  });
}

}  // namespace meshplan
