// What a route sees of a call.

#ifndef MESHPLAN_SERVER_FRONT_RPC_H_
#define MESHPLAN_SERVER_FRONT_RPC_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/jobs/admission.h"

namespace meshplan {

// One call of any method, with its messages as bytes. Thread-safe.
class Rpc {
 public:
  virtual ~Rpc() = default;

  virtual const Caller& caller() const = 0;
  // Only once, so that a call that waits does not hold it.
  virtual std::string TakeRequest() = 0;

  // For a stream. If the caller reads slowly, the message replaces one that is still unsent.
  virtual void Update(std::string_view message) = 0;
  // With the last message, or an error. Only the first counts.
  virtual void Finish(const absl::StatusOr<std::string>& response) = 0;

  // The call ends by itself when its caller cancels or its deadline passes. However it
  // ends, each of these callbacks is called after that.
  virtual void OnEnd(std::function<void()> callback) = 0;
  // Runs `task` on a thread that may block.
  virtual void Resume(std::function<void()> task) = 0;
  // Adds what it worked on to the call's line in the log.
  virtual void NoteJob(std::string_view job) = 0;
};

struct Route {
  std::string path;  // As in "/meshplan.v1.Planner/Plan".
  // It may block. An error finishes the call; otherwise it must do so, now or later.
  std::function<absl::Status(const std::shared_ptr<Rpc>&)> handle;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_RPC_H_
