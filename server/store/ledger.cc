#include "server/store/ledger.h"

#include <utility>

#include "core/base/status.h"
#include "server/rpc/status.h"

// Whatever changes a job's operations first locks the job's row, which counts them. So no operation
// joins a job just as it ends.
namespace meshplan {
namespace {

constexpr std::string_view kSelect =
    "SELECT id, name, tenant, job, with_detail, ended, outcome FROM operations WHERE tenant = $1 ";

Ledger::Operation ReadOperation(Row row) {
  Ledger::Operation operation{Number(row[0]), std::move(row[1]), std::move(row[2]),
                              std::move(row[3]), Number(row[4]) != 0};
  if (!row[5].empty()) operation.outcome = std::move(row[6]);
  return operation;
}

}  // namespace

absl::Status Ledger::Open(const Operation& operation, const LabelMap& labels,
                          std::string_view request) {
  const auto bytes = static_cast<int64_t>(request.size());
  return records_.Write(bytes, [&](Sql& sql) -> absl::Status {
    ASSIGN_OR_RETURN(const int64_t operations,
                     sql.QueryNumber(R"sql(
      INSERT INTO jobs (key, tenant, bytes, operations) VALUES ($1, $2, $3, 1)
      ON CONFLICT (key) DO UPDATE SET bytes = $3, operations = jobs.operations + 1
      RETURNING operations)sql",
                                     {operation.job, operation.tenant, bytes}));
    if (operations == 1) {
      RETURN_IF_ERROR(sql.Execute("INSERT INTO requests VALUES ($1, $2) ON CONFLICT DO NOTHING",
                                  {operation.job, Blob{request}}));
    }
    ASSIGN_OR_RETURN(const int64_t id,
                     sql.QueryNumber(R"sql(
      INSERT INTO operations (name, tenant, job, with_detail) VALUES ($1, $2, $3, $4)
      RETURNING id)sql",
                                     {operation.name, operation.tenant, operation.job,
                                      int64_t{operation.with_detail}}));
    for (const auto& [name, value] : labels) {
      RETURN_IF_ERROR(
          sql.Execute("INSERT INTO operation_labels VALUES ($1, $2, $3)", {id, name, value}));
    }
    return absl::OkStatus();
  });
}

absl::Status Ledger::AddDone(const Operation& operation) {
  return records_.Write(static_cast<int64_t>(operation.outcome->size()), [&](Sql& sql) {
    return sql.Execute(R"sql(
      INSERT INTO operations (name, tenant, job, with_detail, ended, outcome)
      VALUES ($1, $2, $3, $4, {now}, $5))sql",
                       {operation.name, operation.tenant, operation.job,
                        int64_t{operation.with_detail}, Blob{*operation.outcome}});
  });
}

absl::StatusOr<Ledger::Operation> Ledger::Get(std::string_view tenant, std::string_view name) {
  ASSIGN_OR_RETURN(Rows rows,
                   database_.Query(absl::StrCat(kSelect, "AND name = $2"), {tenant, name}));
  if (rows.empty()) return Missing("operation", name);
  return ReadOperation(std::move(rows[0]));
}

absl::Status Ledger::Cancel(const Operation& operation, std::string_view outcome) {
  if (operation.outcome) return absl::OkStatus();
  const absl::Status status = records_.Write(0, [&](Sql& sql) -> absl::Status {
    RETURN_IF_ERROR(
        sql.Execute("UPDATE jobs SET operations = operations - 1 WHERE key = $1", {operation.job}));
    ASSIGN_OR_RETURN(const Rows ended, sql.Query(R"sql(
      UPDATE operations SET ended = {now}, outcome = $2 WHERE id = $1 AND ended IS NULL
      RETURNING 1)sql",
                                                 {operation.id, Blob{outcome}}));
    return ended.empty() ? absl::AbortedError("it has just ended") : absl::OkStatus();
  });
  return absl::IsAborted(status) ? absl::OkStatus() : status;
}

absl::StatusOr<std::vector<Ledger::Operation>> Ledger::List(std::string_view tenant,
                                                            std::optional<bool> done, Page page) {
  const std::string_view state = !done ? "" : *done ? "AND ended IS NOT NULL" : "AND ended IS NULL";
  ASSIGN_OR_RETURN(
      Rows rows,
      database_.Query(absl::StrCat(kSelect, state, " AND id < $2 ORDER BY id DESC LIMIT $3"),
                      {tenant, page.before, page.size}));
  std::vector<Operation> operations;
  for (Row& row : rows) operations.push_back(ReadOperation(std::move(row)));
  return operations;
}

absl::StatusOr<absl::flat_hash_set<std::string>> Ledger::OpenOperations() {
  ASSIGN_OR_RETURN(Rows rows, database_.Query("SELECT name FROM operations WHERE ended IS NULL"));
  absl::flat_hash_set<std::string> names;
  for (Row& row : rows) names.insert(std::move(row[0]));
  return names;
}

absl::StatusOr<std::vector<Ledger::Job>> Ledger::Jobs() {
  ASSIGN_OR_RETURN(Rows rows, database_.Query(R"sql(
    SELECT key, tenant, bytes, operations, leased_until - {now}, progress FROM jobs
    WHERE operations > 0 OR leased_until > {now} ORDER BY id)sql"));
  std::vector<Job> jobs;
  for (Row& row : rows) {
    jobs.push_back({std::move(row[0]), std::move(row[1]), Number(row[2]), Number(row[3]) > 0,
                    Number(row[4]) > 0, std::move(row[5])});
  }
  return jobs;
}

absl::StatusOr<std::string> Ledger::RequestOf(std::string_view job) {
  ASSIGN_OR_RETURN(Rows rows,
                   database_.Query("SELECT request FROM requests WHERE job = $1", {job}));
  if (rows.empty()) return absl::NotFoundError("the job has ended");
  return std::move(rows[0][0]);
}

absl::StatusOr<bool> Ledger::Lease(std::string_view job, std::string_view tenant,
                                   std::string_view holder) {
  if (!database_.is_shared()) return true;
  bool is_taken = false;
  RETURN_IF_ERROR(records_.Write(0, [&](Sql& sql) -> absl::Status {
    RETURN_IF_ERROR(sql.Execute(
        "INSERT INTO jobs (key, tenant) VALUES ($1, $2) ON CONFLICT DO NOTHING", {job, tenant}));
    ASSIGN_OR_RETURN(const Rows taken, sql.Query(R"sql(
      UPDATE jobs SET holder = $2, leased_until = {now} + $3, progress = NULL
      WHERE id = (SELECT id FROM jobs WHERE key = $1 AND leased_until <= {now} {skip_locked})
      RETURNING 1)sql",
                                                 {job, holder, absl::ToInt64Milliseconds(lease_)}));
    is_taken = !taken.empty();
    return absl::OkStatus();
  }));
  return is_taken;
}

absl::Status Ledger::Renew(std::string_view job, std::string_view holder,
                           std::string_view progress) {
  if (!database_.is_shared()) return absl::OkStatus();
  return database_.Execute(
      "UPDATE jobs SET leased_until = {now} + $3, progress = $4 WHERE key = $1 AND holder = $2",
      {job, holder, absl::ToInt64Milliseconds(lease_), Blob{progress}});
}

absl::Status Ledger::Release(std::string_view job, std::string_view holder) {
  if (!database_.is_shared()) return absl::OkStatus();
  return database_.Execute(
      "UPDATE jobs SET holder = NULL, leased_until = 0 WHERE key = $1 AND holder = $2",
      {job, holder});
}

absl::Status Ledger::Finish(std::string_view job, std::string_view outcome, std::string_view plan) {
  return records_.Write(0, [&](Sql& sql) -> absl::Status {
    ASSIGN_OR_RETURN(const Rows ended,
                     sql.Query("DELETE FROM jobs WHERE key = $1 RETURNING operations", {job}));
    if (ended.empty() || Number(ended[0][0]) == 0) return absl::OkStatus();
    RETURN_IF_ERROR(sql.Execute(R"sql(
      INSERT INTO labels (record, name, value)
      SELECT r.id, l.name, l.value
      FROM operations o JOIN operation_labels l ON l.operation = o.id
           JOIN records r ON r.tenant = o.tenant AND r.kind = $2 AND r.key = $3
      WHERE o.job = $1 AND o.ended IS NULL ORDER BY o.id, l.name
      ON CONFLICT DO NOTHING)sql",
                                {job, kPlan, plan}));
    return sql.Execute(
        "UPDATE operations SET ended = {now}, outcome = $2 WHERE job = $1 AND ended IS NULL",
        {job, Blob{outcome}});
  });
}

absl::Status Ledger::Expire(absl::Duration age) {
  RETURN_IF_ERROR(
      database_.Execute("DELETE FROM jobs WHERE operations = 0 AND leased_until <= {now}"));
  return database_.Execute(R"sql(
    DELETE FROM operations WHERE ended < (SELECT {now} - $1))sql",
                           {absl::ToInt64Milliseconds(age)});
}

}  // namespace meshplan
