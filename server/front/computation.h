#ifndef MESHPLAN_SERVER_FRONT_COMPUTATION_H_
#define MESHPLAN_SERVER_FRONT_COMPUTATION_H_

#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/front/fleet.h"
#include "server/front/measurements.h"
#include "server/front/request.h"
#include "server/front/results.h"

namespace meshplan {

// What answers requests.
struct Backend {
  Results& results;
  Measurements& measurements;
  Fleet& fleet;
};

// Answers one request, from the store if it can and else from workers. To measure, it goes round:
//
//     simulate with what is stored --> nothing lacks a measurement --> answer
//        ^              |
//        +-- store <-- measure what does, on a worker with the device
class Computation : private Task {
 public:
  Computation(Request request, const Backend& backend)
      : request_(std::move(request)), backend_(backend) {}

  void Start();

  // From any thread, as long as this exists.
  void Cancel() { backend_.fleet.Cancel(*this); }

 private:
  // Called once, from any thread, and may destroy this.
  virtual void Answer(absl::StatusOr<worker::Result> result, bool from_store) = 0;

  const Request& request() const final { return request_; }
  const worker::Job& job() const final { return is_measuring() ? measuring_ : request_.job; }
  void Complete(absl::StatusOr<worker::Result> result) final;

  bool is_measuring() const { return !measuring_.measure().calls().empty(); }
  void AfterSimulating(worker::Result result);
  absl::Status TakeAttempts(worker::Attempts attempts);
  void Measure();

  Request request_;
  const Backend backend_;
  int simulations_ = 0;
  worker::Job measuring_;  // Has the calls that are still to be measured in this round.
  absl::flat_hash_map<std::string, std::string> failures_;  // Why, by serialized call.
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_COMPUTATION_H_
