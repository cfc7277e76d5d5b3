// What is stored for tenants: graphs, results and measurements, each under a key. The least
// recently used go when the store is full.

#ifndef MESHPLAN_SERVER_STORE_RECORDS_H_
#define MESHPLAN_SERVER_STORE_RECORDS_H_

#include <atomic>
#include <cstdint>
#include <limits>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/base/metrics.h"
#include "server/store/database.h"

namespace meshplan {

inline constexpr std::string_view kAnalysis = "analysis", kPlan = "plan", kGraph = "graph",
                                  kMeasurement = "measurement", kCrash = "crash",
                                  kCapture = "capture", kSurvey = "survey", kChoice = "choice",
                                  kRunSample = "run";

// Where a record is. Every access names a tenant, and sees no other's.
struct Address {
  std::string_view tenant, kind, key;
};

// In two parts, so that the small one can be read without the large one.
struct Content {
  std::string summary;
  std::string detail;
};

using LabelMap = std::map<std::string, std::string>;

struct Record {
  static constexpr int kMaxListed = 100;

  int64_t id = 0;  // Larger for a later one.
  absl::Time created;
  Content content;
  // Of each the newest `kMaxListed`, oldest first.
  std::vector<std::pair<std::string, std::string>> labels;
  std::vector<std::string> runs;
};

// The newest `size` rows whose ids are below `before`, newest first.
struct Page {
  int64_t before = std::numeric_limits<int64_t>::max();
  int64_t size = 0;
};

// Contents that never change, with labels and runs that are added later. When room is short, those
// that were used least recently go, but no measurement and nothing with a label. Thread-safe.
class Records {
 public:
  struct Filter {
    std::string_view tenant, kind;
    std::string_view subject;  // If not empty.
    LabelMap labels;
  };

  Records(Database& database, int64_t max_bytes, Metrics& metrics)
      : database_(database), max_bytes_(max_bytes), metrics_(metrics) {}

  // NOT_FOUND if there is none. A corrupt record is not found either, and `Put` replaces it.
  absl::StatusOr<Record> Get(const Address& address, bool with_detail);
  // Without details. A corrupt record is there with no content, so that pages stay full.
  absl::StatusOr<std::vector<Record>> List(const Filter& filter, Page page);
  // Changes whenever a record with this subject comes or goes.
  absl::StatusOr<std::string> Revision(const Filter& filter);

  // The first content for an address stays: a later one is ALREADY_EXISTS. The subject is what
  // `List` finds it by, such as a plan's graph.
  absl::Status Put(const Address& address, std::string_view subject, const Content& content);

  // Each is NOT_FOUND without the record. Another report under a run's name is ALREADY_EXISTS.
  absl::Status Delete(const Address& address);
  absl::Status AddLabels(const Address& address, const LabelMap& labels);
  absl::Status AddRun(const Address& address, std::string_view name, std::string_view report);

  // A transaction that adds about `bytes`. If it finds no room, it evicts and tries once more.
  absl::Status Write(int64_t bytes, absl::FunctionRef<absl::Status(Sql&)> body);

  // Stores the times of use, and once a minute counts what other replicas have added.
  absl::Status Maintain();

 private:
  absl::Status Evict(int64_t bytes);
  absl::Status Recount();
  absl::Status StoreUses();

  Database& database_;
  const int64_t max_bytes_;
  Metrics& metrics_;
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> counted_at_ = 0;  // In seconds since 1970.

  std::mutex mutex_;
  // When each record was last read, until `StoreUses` writes that. It is ordered by id, so that all
  // replicas lock rows in the same order.
  absl::btree_map<int64_t, absl::Time> used_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_STORE_RECORDS_H_
