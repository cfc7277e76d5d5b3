#include "server/requests/refinements.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "core/base/status.h"
#include "server/base/sha256.h"
#include "server/worker/worker.pb.h"

namespace meshplan {
namespace {

constexpr int kMostRuns = 15, kFewestRuns = 3;
constexpr absl::Duration kLongestAge = absl::Hours(30 * 24);  // Of a run, and of its plan.
constexpr double kAbsurdRatio = 10;                           // Between a run and its prediction.
constexpr double kOutlierRatio = 1.5;       // Between the error of a run and the median error.
constexpr double kPriorWeight = 0.2;        // Of "devices and links are off alike", in runs.
constexpr double kScaleStep = 1.02;         // A smaller change leaves the stored plans in use.
constexpr std::chrono::seconds kMemory(1);  // For which a refinement is not read again.

using Sample = worker::RunSample;

double ErrorOf(const Sample& sample) {
  return sample.measured_seconds() / (sample.device_seconds() + sample.link_seconds());
}

bool IsWithin(double ratio, double limit) { return ratio <= limit && ratio >= 1 / limit; }

void ClearCounts(v1::Cluster& cluster) {
  cluster.clear_nodes();
  cluster.clear_devices_per_node();
  cluster.clear_host_memory_bytes();
  for (v1::Cluster& part : *cluster.mutable_parts()) ClearCounts(part);
}

std::string SubjectOf(v1::Cluster cluster) {
  ClearCounts(cluster);
  return Sha256(cluster.SerializeAsString());
}

// A pipeline's waits grow with both parts.
Sample SampleOf(const v1::Plan& plan, double measured_seconds) {
  const v1::TimeByKind& time = plan.step_by_kind();
  const double link_share = (time.collective_seconds() + time.parameter_traffic_seconds()) /
                            (plan.step_seconds() - time.pipeline_seconds());
  const bool is_refined = plan.has_refinement();
  Sample sample;
  sample.set_measured_seconds(measured_seconds);
  sample.set_device_seconds(plan.step_seconds() * (1 - link_share) /
                            (is_refined ? plan.refinement().device_scale() : 1));
  sample.set_link_seconds(plan.step_seconds() * link_share /
                          (is_refined ? plan.refinement().link_scale() : 1));
  return sample;
}

// Least squares on the relative errors, drawn towards `common` where the runs say little.
v1::Refinement Fit(const std::vector<Sample>& samples, double common) {
  double dd = kPriorWeight, dl = 0, ll = kPriorWeight, d1 = kPriorWeight, l1 = kPriorWeight;
  for (const Sample& sample : samples) {
    const double d = common * sample.device_seconds() / sample.measured_seconds(),
                 l = common * sample.link_seconds() / sample.measured_seconds();
    dd += d * d;
    dl += d * l;
    ll += l * l;
    d1 += d;
    l1 += l;
  }
  const auto scale = [&](double numerator) {
    const double own =
        std::clamp(numerator / (dd * ll - dl * dl), 1 / kOutlierRatio, kOutlierRatio);
    return std::pow(kScaleStep, std::round(std::log(common * own) / std::log(kScaleStep)));
  };
  v1::Refinement refinement;
  refinement.set_device_scale(scale(d1 * ll - l1 * dl));
  refinement.set_link_scale(scale(l1 * dd - d1 * dl));
  refinement.set_runs(static_cast<int>(samples.size()));
  return refinement;
}

std::optional<v1::Refinement> RefinementFrom(const std::vector<Record>& newest) {
  std::vector<Sample> samples;
  for (const Record& record : newest) {
    if (Sample sample; record.created + kLongestAge > absl::Now() &&
                       sample.ParseFromString(record.content.summary) &&
                       IsWithin(ErrorOf(sample), kAbsurdRatio)) {
      samples.push_back(sample);
    }
  }
  const size_t count = samples.size();
  if (count < kFewestRuns) return std::nullopt;
  std::ranges::sort(samples, {}, ErrorOf);
  const double median = ErrorOf(samples[count / 2]);
  std::erase_if(samples, [&](const Sample& each) {
    return !IsWithin(ErrorOf(each) / median, kOutlierRatio);
  });
  if (samples.size() < kFewestRuns || 2 * samples.size() <= count) return std::nullopt;
  return Fit(samples, median);
}

}  // namespace

absl::Status Refinements::Learn(const Address& plan, const v1::Run& run) {
  ASSIGN_OR_RETURN(const Record record, records_.Get(plan, /*with_detail=*/false));
  v1::Plan summary;
  const bool is_stale = record.created + kLongestAge < absl::Now();
  // Another stack's run tells as much about its kernels as about the cluster.
  if (is_stale || run.out_of_memory() || !summary.ParseFromString(record.content.summary) ||
      !summary.target().empty() || summary.layout().fused()) {
    return absl::OkStatus();
  }
  const Sample sample = SampleOf(summary, run.step_seconds());
  if (!IsWithin(ErrorOf(sample), kAbsurdRatio)) return absl::OkStatus();
  const std::string key = Sha256(absl::StrCat(plan.key, run.run_id()));
  const absl::Status stored = records_.Put(
      {plan.tenant, kRunSample, key}, SubjectOf(summary.cluster()), {sample.SerializeAsString()});
  const std::scoped_lock lock(mutex_);
  Forget();
  return absl::IsAlreadyExists(stored) ? absl::OkStatus() : stored;
}

absl::StatusOr<std::optional<v1::Refinement>> Refinements::Of(std::string_view tenant,
                                                              const v1::Cluster& cluster) {
  const std::pair key(std::string(tenant), SubjectOf(cluster));
  std::unique_lock lock(mutex_);
  if (std::chrono::steady_clock::now() > forgotten_at_ + kMemory) Forget();
  if (const auto found = known_.find(key); found != known_.end()) return found->second;
  const auto read_after = forgotten_at_;
  lock.unlock();
  ASSIGN_OR_RETURN(const std::vector<Record> newest,
                   records_.List({tenant, kRunSample, key.second}, {.size = kMostRuns}));
  const std::optional<v1::Refinement> refinement = RefinementFrom(newest);
  lock.lock();
  if (forgotten_at_ == read_after) known_[key] = refinement;  // Else a run may have come meanwhile.
  return refinement;
}

void Refinements::Forget() {
  known_.clear();
  forgotten_at_ = std::chrono::steady_clock::now();
}

}  // namespace meshplan
