#include "server/store/records.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "core/base/status.h"
#include "server/base/sha256.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

// What a write may need beyond its bytes, since tables and indexes grow by pages.
constexpr int64_t kSlackBytes = 64 << 10;

// The columns that `ReadRecord` takes. The last says whether there are labels or runs.
std::string Select(bool with_detail) {
  return absl::StrCat(
      "SELECT r.id, r.created, c.summary_sha256, c.summary, ",
      with_detail ? "c.detail_sha256, c.detail, " : "'', '', ",
      "CASE WHEN EXISTS (SELECT 1 FROM labels WHERE record = r.id) "
      "OR EXISTS (SELECT 1 FROM runs WHERE record = r.id) THEN 1 ELSE 0 END "
      "FROM records r JOIN contents c ON c.record = r.id WHERE r.tenant = $1 AND r.kind = $2 ");
}

absl::Status ReadLabelsAndRuns(Sql& sql, Record& record) {
  ASSIGN_OR_RETURN(Rows rows, sql.Query(R"sql(
    SELECT * FROM (SELECT id, name, value, CAST(NULL AS {blob}) FROM labels WHERE record = $1
                   ORDER BY id DESC LIMIT $2) AS labels
    UNION ALL
    SELECT * FROM (SELECT id, '', '', report FROM runs WHERE record = $1
                   ORDER BY id DESC LIMIT $2) AS runs
    ORDER BY 1)sql",
                                        {record.id, int64_t{Record::kMaxListed}}));
  for (Row& row : rows) {
    if (row[1].empty()) {
      record.runs.push_back(std::move(row[3]));
    } else {
      record.labels.emplace_back(std::move(row[1]), std::move(row[2]));
    }
  }
  return absl::OkStatus();
}

// Nothing for a corrupt record. That loses its contents, and keeps its labels and runs for when it
// is computed again.
absl::StatusOr<std::optional<Record>> ReadRecord(Sql& sql, Row row, bool with_detail) {
  Record record{.id = Number(row[0]), .created = absl::FromUnixMillis(Number(row[1]))};
  if (row[2] != Sha256(row[3]) || (with_detail && row[4] != Sha256(row[5]))) {
    LOG(WARNING) << "dropping the contents of the corrupt record " << record.id;
    RETURN_IF_ERROR(sql.Execute("DELETE FROM contents WHERE record = $1", {record.id}));
    return std::nullopt;
  }
  record.content = {std::move(row[3]), std::move(row[5])};
  if (Number(row[6]) != 0) RETURN_IF_ERROR(ReadLabelsAndRuns(sql, record));
  return record;
}

// Returns the record's id, and keeps it from being evicted until the transaction ends.
absl::StatusOr<int64_t> LockRecord(Sql& sql, const Address& at) {
  ASSIGN_OR_RETURN(const Rows rows, sql.Query(R"sql(
    UPDATE records SET used = {now} WHERE tenant = $1 AND kind = $2 AND key = $3 RETURNING id)sql",
                                              {at.tenant, at.kind, at.key}));
  if (rows.empty()) return Missing(at.kind, at.key);
  return Number(rows[0][0]);
}

}  // namespace

absl::StatusOr<Record> Records::Get(const Address& at, bool with_detail) {
  ASSIGN_OR_RETURN(Rows rows, database_.Query(Select(with_detail) + "AND r.key = $3",
                                              {at.tenant, at.kind, at.key}));
  if (rows.empty()) return Missing(at.kind, at.key);
  ASSIGN_OR_RETURN(auto record, ReadRecord(database_, std::move(rows[0]), with_detail));
  if (!record) return Missing(at.kind, at.key);
  const std::scoped_lock lock(mutex_);
  used_[record->id] = absl::Now();
  return *std::move(record);
}

absl::StatusOr<std::vector<Record>> Records::List(const Filter& filter, Page page) {
  std::string statement = Select(false) + "AND r.id < $3";
  std::vector<SqlValue> values = {filter.tenant, filter.kind, page.before, page.size};
  const auto place = [&](std::string_view value) {
    values.emplace_back(value);
    return absl::StrCat("$", values.size());
  };
  if (!filter.subject.empty()) statement += " AND r.subject = " + place(filter.subject);
  for (const auto& [name, value] : filter.labels) {
    statement += " AND r.id IN (SELECT record FROM labels WHERE name = " + place(name);
    statement += " AND value = " + place(value) + ")";
  }
  ASSIGN_OR_RETURN(Rows rows, database_.Query(statement + " ORDER BY r.id DESC LIMIT $4", values));
  std::vector<Record> records;
  for (Row& row : rows) {
    const int64_t id = Number(row[0]);
    ASSIGN_OR_RETURN(auto record, ReadRecord(database_, std::move(row), /*with_detail=*/false));
    records.push_back(std::move(record).value_or(Record{.id = id}));
  }
  return records;
}

absl::StatusOr<std::string> Records::Revision(const Filter& filter) {
  ASSIGN_OR_RETURN(const Rows rows, database_.Query(R"sql(
    SELECT count(*), max(created) FROM records WHERE tenant = $1 AND kind = $2 AND subject = $3)sql",
                                                    {filter.tenant, filter.kind, filter.subject}));
  return Number(rows[0][0]) == 0 ? "" : absl::StrCat(rows[0][0], " ", rows[0][1]);
}

absl::Status Records::Put(const Address& at, std::string_view subject, const Content& content) {
  const auto bytes = static_cast<int64_t>(content.summary.size() + content.detail.size());
  const std::string summary_sha256 = Sha256(content.summary),
                    detail_sha256 = Sha256(content.detail);
  RETURN_IF_ERROR(Write(bytes, [&](Sql& sql) -> absl::Status {
    ASSIGN_OR_RETURN(const int64_t id,
                     sql.QueryNumber(R"sql(
      INSERT INTO records (tenant, kind, key, subject, bytes, created, used)
      VALUES ($1, $2, $3, $4, $5, {now}, {now})
      ON CONFLICT (tenant, kind, key) DO UPDATE SET bytes = $5, created = {now} RETURNING id)sql",
                                     {at.tenant, at.kind, at.key, subject, bytes}));
    ASSIGN_OR_RETURN(const Rows added, sql.Query(R"sql(
      INSERT INTO contents VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING RETURNING 1)sql",
                                                 {id, summary_sha256, detail_sha256,
                                                  Blob{content.summary}, Blob{content.detail}}));
    return added.empty() ? absl::AlreadyExistsError("it is stored already") : absl::OkStatus();
  }));
  bytes_ += bytes;
  return absl::OkStatus();
}

absl::Status Records::Delete(const Address& at) {
  ASSIGN_OR_RETURN(const Rows rows, database_.Query(R"sql(
    DELETE FROM records WHERE tenant = $1 AND kind = $2 AND key = $3 RETURNING bytes)sql",
                                                    {at.tenant, at.kind, at.key}));
  if (rows.empty()) return Missing(at.kind, at.key);
  bytes_ -= Number(rows[0][0]);
  return absl::OkStatus();
}

absl::Status Records::AddLabels(const Address& at, const LabelMap& labels) {
  return Write(0, [&](Sql& sql) -> absl::Status {
    ASSIGN_OR_RETURN(const int64_t id, LockRecord(sql, at));
    for (const auto& [name, value] : labels) {
      RETURN_IF_ERROR(sql.Execute(
          "INSERT INTO labels (record, name, value) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
          {id, name, value}));
    }
    return absl::OkStatus();
  });
}

absl::Status Records::AddRun(const Address& at, std::string_view name, std::string_view report) {
  return Write(0, [&](Sql& sql) -> absl::Status {
    ASSIGN_OR_RETURN(const int64_t id, LockRecord(sql, at));
    ASSIGN_OR_RETURN(const Rows rows, sql.Query(R"sql(
      INSERT INTO runs (record, name, report) VALUES ($1, $2, $3)
      ON CONFLICT (record, name) DO UPDATE SET name = $2 RETURNING report)sql",
                                                {id, name, Blob{report}}));
    return rows[0][0] == report ? absl::OkStatus() : absl::AlreadyExistsError("it differs");
  });
}

absl::Status Records::Write(int64_t bytes, absl::FunctionRef<absl::Status(Sql&)> body) {
  const auto attempt = [&] {
    return bytes > 0 && bytes_ + bytes > max_bytes_
               ? absl::ResourceExhaustedError("it has reached --max_store_size")
               : database_.Transact(body);
  };
  absl::Status status = attempt();
  // Nothing is evicted for what could never fit. A hundredth more spares the next writes the work.
  if (absl::IsResourceExhausted(status) && bytes < max_bytes_) {
    const int64_t room = bytes + std::min(kSlackBytes, max_bytes_ / 8) + max_bytes_ / 100;
    status = Evict(room);
    if (status.ok()) status = attempt();
  }
  return absl::IsResourceExhausted(status) ? Prefixed(status, "the store is full: ") : status;
}

absl::Status Records::Evict(int64_t bytes) {
  RETURN_IF_ERROR(Recount());
  StoreUses().IgnoreError();  // Even that may find no room.
  bytes += std::max<int64_t>(bytes_ - max_bytes_, 0);
  while (bytes > 0) {
    ASSIGN_OR_RETURN(const Rows oldest, database_.Query(R"sql(
      SELECT id, used FROM records
      WHERE kind <> $1 AND NOT EXISTS (SELECT 1 FROM labels WHERE record = records.id)
      ORDER BY used, id LIMIT 256)sql",
                                                        {kMeasurement}));
    if (oldest.empty()) break;
    RETURN_IF_ERROR(database_.Transact([&](Sql& sql) -> absl::Status {
      for (auto row = oldest.begin(); row != oldest.end() && bytes > 0; ++row) {
        // One that has just been given a label has a later time of use.
        ASSIGN_OR_RETURN(const Rows gone, sql.Query(R"sql(
          DELETE FROM records WHERE id = $1 AND used = $2 RETURNING bytes)sql",
                                                    {Number((*row)[0]), Number((*row)[1])}));
        if (gone.empty()) continue;
        bytes -= Number(gone[0][0]);
        bytes_ -= Number(gone[0][0]);
        metrics_.evictions.Increment();
      }
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

absl::Status Records::Maintain() {
  if (absl::ToUnixSeconds(absl::Now()) >= counted_at_ + 60) RETURN_IF_ERROR(Recount());
  metrics_.store_bytes.Set(static_cast<double>(bytes_));
  return StoreUses();
}

absl::Status Records::Recount() {
  ASSIGN_OR_RETURN(bytes_, database_.QueryNumber("SELECT CAST(sum(bytes) AS BIGINT) FROM records"));
  counted_at_ = absl::ToUnixSeconds(absl::Now());
  return absl::OkStatus();
}

absl::Status Records::StoreUses() {
  std::unique_lock lock(mutex_);
  const auto used = std::exchange(used_, {});
  lock.unlock();
  if (used.empty()) return absl::OkStatus();
  return database_.Transact([&](Sql& sql) -> absl::Status {
    for (const auto& [id, time] : used) {
      RETURN_IF_ERROR(sql.Execute("UPDATE records SET used = {now} - $2 WHERE id = $1",
                                  {id, absl::ToInt64Milliseconds(absl::Now() - time)}));
    }
    return absl::OkStatus();
  });
}

}  // namespace meshplan
