// The server's metrics, for Prometheus. docs/operating.md lists them.

#ifndef MESHPLAN_SERVER_BASE_METRICS_H_
#define MESHPLAN_SERVER_BASE_METRICS_H_

#include <memory>

#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"

namespace meshplan {

// All that the front end counts. No label has a tenant's name or a user's text. Thread-safe.
struct Metrics {
  template <typename Kind>
  using Family = prometheus::Family<Kind>;

  static inline const prometheus::Histogram::BucketBoundaries kSeconds = {
      0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5, 20, 60, 300, 3600};

  std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();

  Family<prometheus::Counter>& calls =
      Add(prometheus::BuildCounter(), "meshplan_calls_total", "Ended calls, by method and code.");
  Family<prometheus::Histogram>& call_seconds =
      Add(prometheus::BuildHistogram(), "meshplan_call_seconds", "Their times, by method.");
  Family<prometheus::Counter>& requests =
      Add(prometheus::BuildCounter(), "meshplan_requests_total",
          "Requests that need a job, by source: the store, a shared job or a new one.");
  Family<prometheus::Counter>& worker_runs =
      Add(prometheus::BuildCounter(), "meshplan_worker_runs_total",
          "Jobs given to workers, by kind: capture, analyze, survey, plan or measure.");
  Family<prometheus::Counter>& worker_losses =
      Add(prometheus::BuildCounter(), "meshplan_worker_losses_total",
          "Workers lost during a job, by cause: crash, kill, memory or overrun.");
  Family<prometheus::Gauge>& jobs =
      Add(prometheus::BuildGauge(), "meshplan_jobs",
          "Jobs, by state: queued, running, or elsewhere on another replica.");
  prometheus::Histogram& queue_seconds =
      Add(prometheus::BuildHistogram(), "meshplan_queue_seconds", "Jobs' times in the queue.")
          .Add({}, kSeconds);
  prometheus::Gauge& store_bytes =
      Add(prometheus::BuildGauge(), "meshplan_store_bytes", "The size of stored records.").Add({});
  prometheus::Counter& evictions =
      Add(prometheus::BuildCounter(), "meshplan_evictions_total", "Records evicted.").Add({});
  prometheus::Gauge& ready =
      Add(prometheus::BuildGauge(), "meshplan_ready", "1 if the server takes new work.").Add({});

 private:
  template <typename Builder>
  auto Add(Builder builder, const char* name, const char* help)
      -> decltype(builder.Register(*registry)) {
    return builder.Name(name).Help(help).Register(*registry);
  }
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_BASE_METRICS_H_
