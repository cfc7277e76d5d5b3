#include "server/requests/refinements.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "core/base/status.h"
#include "server/base/sha256.h"
#include "server/convert/convert.h"
#include "server/worker/worker.pb.h"

namespace meshplan {
namespace {

constexpr int kMostRuns = 15, kFewestRuns = 3;
constexpr absl::Duration kLongestAge = absl::Hours(30 * 24);  // Of a run, and of its plan.
constexpr double kAbsurdRatio = 10;                           // Between a run and its prediction.
constexpr double kOutlierRatio = 1.5;       // Between the error of a run and the median error.
constexpr double kMostClassRatio = 3;       // Between the error of a class of work and that.
constexpr double kPriorWeight = 0.02;       // Of "all classes are off alike", in runs.
constexpr double kScaleStep = 1.02;         // A smaller change leaves the stored plans in use.
constexpr std::chrono::seconds kMemory(1);  // For which a refinement is not read again.

// A run, with the step that the unrefined profile predicts for it.
struct Sample {
  double measured_seconds = 0;
  ByWork seconds{};

  double Predicted(const ByWork& scales) const {
    return std::inner_product(seconds.begin(), seconds.end(), scales.begin(), 0.0);
  }
  double error() const { return measured_seconds / Predicted(ByWork::All(1)); }
};

// For a stored plan or sample that tells only devices and links apart.
ByWork Spread(double device_seconds, double link_seconds) {
  ByWork seconds = ByWork::All(device_seconds / (ByWork().size() - 1));
  seconds[ByWork::kTraffic] = link_seconds;
  return seconds;
}

Sample FromProto(const worker::RunSample& proto) {
  return {proto.measured_seconds(), proto.has_seconds()
                                        ? meshplan::FromProto(proto.seconds())
                                        : Spread(proto.device_seconds(), proto.link_seconds())};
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

ByWork UnrefinedSeconds(const v1::Plan& plan) {
  const v1::TimeByKind& time = plan.step_by_kind();
  const double links = plan.step_seconds() *
                       (time.collective_seconds() + time.parameter_traffic_seconds()) /
                       (plan.step_seconds() - time.pipeline_seconds());
  ByWork seconds = plan.has_step_by_work() ? meshplan::FromProto(plan.step_by_work())
                                           : Spread(plan.step_seconds() - links, links);
  if (!plan.has_refinement()) return seconds;
  std::ranges::transform(seconds, ScalesOf(plan.refinement()), seconds.begin(), std::divides());
  return seconds;
}

// Least squares on the relative errors, drawn towards `common` where the runs say little. It solves
// for one class at a time, which lets each keep to its bounds.
ByWork Fit(const std::vector<Sample>& samples, double common) {
  constexpr int kRounds = 200;
  ByWork scales = ByWork::All(common);
  for (int round = 0; round < kRounds; ++round) {
    for (size_t work = 0; work < scales.size(); ++work) {
      double curvature = kPriorWeight, slope = kPriorWeight * (scales[work] / common - 1);
      for (const Sample& sample : samples) {
        const double share = common * sample.seconds[work] / sample.measured_seconds;
        curvature += share * share;
        slope += share * (sample.Predicted(scales) / sample.measured_seconds - 1);
      }
      scales[work] = std::clamp(scales[work] - common * slope / curvature, common / kMostClassRatio,
                                common * kMostClassRatio);
    }
  }
  for (double& scale : scales) {
    scale = std::pow(kScaleStep, std::round(std::log(scale) / std::log(kScaleStep)));
  }
  return scales;
}

// Of all classes but traffic, each by its part of the runs.
double DeviceScale(const std::vector<Sample>& samples, ByWork scales) {
  ByWork ones = ByWork::All(1);
  scales[ByWork::kTraffic] = ones[ByWork::kTraffic] = 0;
  double refined = 0, given = 0;
  for (const Sample& sample : samples) {
    refined += sample.Predicted(scales) / sample.measured_seconds;
    given += sample.Predicted(ones) / sample.measured_seconds;
  }
  return given > 0 ? refined / given : 1;
}

std::optional<v1::Refinement> RefinementFrom(const std::vector<Record>& newest) {
  std::vector<Sample> samples;
  for (const Record& record : newest) {
    if (worker::RunSample proto; record.created + kLongestAge > absl::Now() &&
                                 proto.ParseFromString(record.content.summary) &&
                                 IsWithin(FromProto(proto).error(), kAbsurdRatio)) {
      samples.push_back(FromProto(proto));
    }
  }
  const size_t count = samples.size();
  if (count < kFewestRuns) return std::nullopt;
  std::ranges::sort(samples, {}, &Sample::error);
  const double median = samples[count / 2].error();
  std::erase_if(
      samples, [&](const Sample& each) { return !IsWithin(each.error() / median, kOutlierRatio); });
  if (samples.size() < kFewestRuns || 2 * samples.size() <= count) return std::nullopt;
  const ByWork scales = Fit(samples, median);
  v1::Refinement refinement;
  *refinement.mutable_scales() = ToProto(scales);
  refinement.set_device_scale(DeviceScale(samples, scales));
  refinement.set_link_scale(scales[ByWork::kTraffic]);
  refinement.set_runs(static_cast<int>(samples.size()));
  return refinement;
}

}  // namespace

absl::Status Refinements::Learn(const Address& plan, const v1::Run& run) {
  ASSIGN_OR_RETURN(const Record record, records_.Get(plan, /*with_detail=*/false));
  v1::Plan summary;
  const bool is_stale = record.created + kLongestAge < absl::Now();
  // Another stack's run tells as much about its kernels as about the cluster.
  if (is_stale || run.out_of_memory() || !summary.ParseFromString(record.content.summary) ||
      !summary.target().empty() || summary.layout().fused() || summary.layout().deep_ep() ||
      summary.layout().overlap_micro_batches()) {
    return absl::OkStatus();
  }
  worker::RunSample sample;
  sample.set_measured_seconds(run.step_seconds());
  *sample.mutable_seconds() = ToProto(UnrefinedSeconds(summary));
  if (!IsWithin(FromProto(sample).error(), kAbsurdRatio)) return absl::OkStatus();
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
  std::optional<v1::Refinement> refinement = RefinementFrom(newest);
  lock.lock();
  if (forgotten_at_ == read_after) known_[key] = refinement;  // Else a run may have come meanwhile.
  return refinement;
}

void Refinements::Forget() {
  known_.clear();
  forgotten_at_ = std::chrono::steady_clock::now();
}

}  // namespace meshplan
