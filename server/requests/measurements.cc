#include "server/requests/measurements.h"

#include <ranges>

#include "absl/strings/ascii.h"
#include "core/base/status.h"
#include "server/base/sha256.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

// A key is this and the SHA-256 of a call, which has the operator and its operands' types.
std::string SubjectOf(std::string_view device) { return Sha256(absl::AsciiStrToLower(device)); }

}  // namespace

absl::StatusOr<std::shared_ptr<const Measurements::Snapshot>> Measurements::Of(
    std::string_view tenant, std::string_view device) {
  const std::string subject = SubjectOf(device);
  const Records::Filter filter{tenant, kMeasurement, subject};
  Snapshot fresh;
  ASSIGN_OR_RETURN(fresh.revision, records_.Revision(filter));
  if (fresh.revision.empty()) return std::make_shared<const Snapshot>();

  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const Snapshot>& kept = snapshots_[{std::string(tenant), subject}];
  if (kept != nullptr && kept->revision == fresh.revision) return kept;
  ASSIGN_OR_RETURN(const std::vector<Record> records,
                   records_.List(filter, {.size = kMaxPerDevice}));
  for (const Record& record : std::views::reverse(records)) {
    worker::Measurement measurement;
    if (!measurement.ParseFromString(record.content.summary) || !FromProto(measurement).ok()) {
      continue;
    }
    fresh.all.push_back(std::move(measurement));
    fresh.digest = Sha256(fresh.digest + record.content.summary);
  }
  return kept = std::make_shared<const Snapshot>(std::move(fresh));
}

absl::Status Measurements::Add(std::string_view tenant, std::string_view device,
                               const worker::Measurement& measurement) {
  const std::string subject = SubjectOf(device);
  const std::string key = subject + Sha256(measurement.call().SerializeAsString());
  const absl::Status status =
      records_.Put({tenant, kMeasurement, key}, subject, {measurement.SerializeAsString()});
  return absl::IsAlreadyExists(status) ? absl::OkStatus() : status;
}

}  // namespace meshplan
