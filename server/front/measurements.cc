#include "server/front/measurements.h"

#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "core/graph/status.h"
#include "server/convert/convert.h"
#include "server/rpc/sha256.h"

namespace meshplan {
namespace {

constexpr std::string_view kKind = "measurement";

// A key is this and the SHA-256 of a call, which has the operator and its operands' types.
std::string PrefixOf(std::string_view device) { return Sha256(absl::AsciiStrToLower(device)); }

std::shared_ptr<const Measurements::Snapshot> SnapshotOf(std::vector<worker::Measurement> all) {
  if (all.size() > Measurements::kMaxPerDevice) {
    all.erase(all.begin(), all.end() - Measurements::kMaxPerDevice);
  }
  std::string digest;
  for (const worker::Measurement& each : all)
    digest = Sha256(absl::StrCat(digest, each.SerializeAsString()));
  return std::make_shared<const Measurements::Snapshot>(std::move(all), std::move(digest));
}

}  // namespace

std::shared_ptr<const Measurements::Snapshot> Measurements::Of(std::string_view device) {
  const absl::MutexLock lock(mutex_);
  return Read(PrefixOf(device));
}

absl::Status Measurements::Add(std::string_view device,
                               std::vector<worker::Measurement> measurements) {
  for (const worker::Measurement& each : measurements) RETURN_IF_ERROR(FromProto(each).status());
  const std::string prefix = PrefixOf(device);
  const absl::MutexLock lock(mutex_);
  std::vector<worker::Measurement> all = Read(prefix)->all;
  absl::flat_hash_set<std::string> calls;
  for (const worker::Measurement& each : all) calls.insert(each.call().SerializeAsString());
  for (worker::Measurement& each : measurements) {
    const auto [call, is_new] = calls.insert(each.call().SerializeAsString());
    if (!is_new) continue;
    const absl::Status stored =
        store_.Put(kKind, prefix + Sha256(*call), {each.SerializeAsString()});
    if (!stored.ok() && !absl::IsAlreadyExists(stored)) {
      LOG_EVERY_N_SEC(WARNING, 60) << "cannot store a measurement: " << stored.message();
    }
    all.push_back(std::move(each));
  }
  snapshots_[prefix] = SnapshotOf(std::move(all));
  return absl::OkStatus();
}

std::shared_ptr<const Measurements::Snapshot> Measurements::Read(const std::string& prefix) {
  if (const auto found = snapshots_.find(prefix); found != snapshots_.end()) return found->second;
  const absl::StatusOr<std::vector<std::string>> keys = store_.List(kKind, prefix, kMaxPerDevice);
  if (!keys.ok()) {
    LOG_EVERY_N_SEC(WARNING, 60) << "cannot read measurements: " << keys.status().message();
    return SnapshotOf({});
  }
  std::vector<worker::Measurement> all;
  for (const std::string& key : *keys) {
    const absl::StatusOr<Record> record = store_.Get(kKind, key, /*with_detail=*/false);
    worker::Measurement measurement;
    if (record.ok() && measurement.ParseFromString(record->summary) &&
        FromProto(measurement).ok()) {
      all.push_back(std::move(measurement));
    }
  }
  if (all.empty()) return SnapshotOf({});
  return snapshots_[prefix] = SnapshotOf(std::move(all));
}

}  // namespace meshplan
