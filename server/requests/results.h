// The store as a cache of results.

#ifndef MESHPLAN_SERVER_REQUESTS_RESULTS_H_
#define MESHPLAN_SERVER_REQUESTS_RESULTS_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/requests/answer.h"
#include "server/requests/measurements.h"
#include "server/requests/refinements.h"
#include "server/requests/request.h"
#include "server/store/records.h"
#include "server/worker/worker.pb.h"

namespace meshplan {

// What a worker has made of a request.
struct Computed {
  worker::Result result;
  // Stands for the evidence that it had, and for whatever kept more from it.
  std::string calibration;
};

// What a tenant's measurements and reported runs say about the hardware of a request.
struct Evidence {
  std::shared_ptr<const Measurements::Snapshot> measured =
      std::make_shared<const Measurements::Snapshot>();
  std::optional<v1::Refinement> refinement;

  std::string Digest() const;  // Empty if there is none.
};

// Which stored result answers which request. A database that is UNAVAILABLE fails each call. Any
// other fault of the store costs time, but never an answer. Thread-safe.
class Results {
 public:
  // Only results of this build answer requests. Plans of any build open by their id.
  Results(Records& records, const worker::Build& build, absl::Duration quarantine);

  Measurements& measurements() { return measurements_; }
  Refinements& refinements() { return refinements_; }
  absl::StatusOr<Evidence> EvidenceFor(const Request& request);

  // Nothing if it must be computed, and INTERNAL if its graph is in quarantine.
  absl::StatusOr<std::optional<Answer>> Find(const Request& request, bool with_detail);

  // With its detail, and with the key that it is to be stored under.
  Answer AnswerOf(const Request& request, Computed computed) const;
  // Stores it, or replaces it with the one that was stored first. After a failure it is unchanged.
  absl::Status Keep(const Request& request, Answer& answer);

  // Where the store fails, it warns in the answer.
  absl::Status AddLabels(std::string_view tenant, const LabelMap& labels, Answer& answer);

  // Refuses the request's graph for a while, with `crash` as the reason. Returns the refusal.
  absl::Status Quarantine(const Request& request, const absl::Status& crash);

 private:
  std::string Key(const Request& request, std::string_view calibration, bool cut_short) const;
  absl::StatusOr<std::optional<Record>> Read(const Address& address, bool with_detail);
  absl::Status Refusal(std::string_view reason, absl::Time since) const;

  Records& records_;
  Measurements measurements_{records_};
  Refinements refinements_{records_};
  const std::string build_;
  const absl::Duration quarantine_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_REQUESTS_RESULTS_H_
