#ifndef MESHPLAN_SERVER_FRONT_REQUEST_H_
#define MESHPLAN_SERVER_FRONT_REQUEST_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/graph/validate.h"
#include "server/worker/worker.pb.h"

namespace meshplan {

struct RequestLimits {
  GraphLimits graph;
  int64_t devices = 1 << 20;
  absl::Duration default_time_limit = absl::Seconds(60);
  absl::Duration max_time_limit = absl::Hours(1);
};

// A valid request to analyse or plan. Those that mean the same are equal, however they were spelt.
struct Request {
  worker::Job job;
  std::string graph_fingerprint;
  // The SHA-256 of `job` without its measurements, and without its time limit, which matters only
  // to a plan that it cuts short.
  std::string digest;
  absl::Duration time_limit;
  bool with_program = false;
  std::string device;
  bool measure = false;
  // Stands for the measurements in `job`, and for whatever kept others out of it.
  std::string calibration;
};

// Each reads the bytes of a message as they came from the caller.
absl::StatusOr<Request> ReadAnalyzeRequest(std::string_view bytes, const RequestLimits& limits);
absl::StatusOr<Request> ReadPlanRequest(std::string_view bytes, const RequestLimits& limits);

absl::Status Parse(std::string_view bytes, google::protobuf::MessageLite& message);
absl::StatusOr<bool> WithProgram(v1::PlanView view);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_REQUEST_H_
