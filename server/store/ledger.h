// The work that has been promised, and who is doing it. An *operation* is a caller's claim on a
// *job*, which equal requests share. A *lease* keeps other replicas from a job while its holder
// renews it. A database that is not shared needs none, so after a crash work resumes at once.
// Thread-safe.

#ifndef MESHPLAN_SERVER_STORE_LEDGER_H_
#define MESHPLAN_SERVER_STORE_LEDGER_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/store/database.h"
#include "server/store/records.h"

namespace meshplan {

class Ledger {
 public:
  struct Operation {
    int64_t id = 0;  // Larger for a later one.
    std::string name, tenant, job;
    bool with_detail = false;
    std::optional<std::string> outcome;  // Once it is done.
  };

  struct Job {
    std::string key, tenant;
    int64_t bytes = 0;  // Of its request.
    bool has_operations = false;
    bool is_leased = false;
    std::string progress;  // As its holder last gave it.
  };

  Ledger(Database& database, Records& records, absl::Duration lease)
      : database_(database), records_(records), lease_(lease) {}

  // Both store an operation durably. `Open` also makes its job, unless that exists. `AddDone` is
  // for an operation that has its outcome already.
  absl::Status Open(const Operation& operation, const LabelMap& labels, std::string_view request);
  absl::Status AddDone(const Operation& operation);

  // NOT_FOUND for an unknown name.
  absl::StatusOr<Operation> Get(std::string_view tenant, std::string_view name);
  // One that is done keeps its outcome.
  absl::Status Cancel(const Operation& operation, std::string_view outcome);

  absl::StatusOr<std::vector<Operation>> List(std::string_view tenant, std::optional<bool> done,
                                              Page page);
  absl::StatusOr<absl::flat_hash_set<std::string>> OpenOperations();  // Their names.

  // Those with operations or a lease, oldest first.
  absl::StatusOr<std::vector<Job>> Jobs();
  absl::StatusOr<std::string> RequestOf(std::string_view job);

  // Whether `holder` now has the lease. Only its holder renews or releases one.
  absl::StatusOr<bool> Lease(std::string_view job, std::string_view tenant,
                             std::string_view holder);
  absl::Status Renew(std::string_view job, std::string_view holder, std::string_view progress);
  absl::Status Release(std::string_view job, std::string_view holder);

  // Ends a job and its open operations, whose labels go to the stored plan with the key `plan`.
  absl::Status Finish(std::string_view job, std::string_view outcome, std::string_view plan);

  // Forgets operations that ended more than `age` ago, and jobs that nobody wants.
  absl::Status Expire(absl::Duration age);

  absl::Duration lease() const { return lease_; }

 private:
  Database& database_;
  Records& records_;
  const absl::Duration lease_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_STORE_LEDGER_H_
