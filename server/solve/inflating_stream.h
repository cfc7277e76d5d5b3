// The bytes of a file, gzipped or not, as a stream for RapidJSON. Zeros follow the end.

#ifndef MESHPLAN_SERVER_SOLVE_INFLATING_STREAM_H_
#define MESHPLAN_SERVER_SOLVE_INFLATING_STREAM_H_

#include <zlib.h>

#include <cstddef>
#include <vector>

#include "absl/status/status.h"

namespace meshplan {

class InflatingStream {
 public:
  using Ch = char;

  // Takes over the descriptor.
  explicit InflatingStream(int descriptor);
  InflatingStream(const InflatingStream&) = delete;
  InflatingStream& operator=(const InflatingStream&) = delete;
  ~InflatingStream();

  char Peek() const { return *next_; }
  char Take() {
    const char taken = *next_;
    if (++next_ >= end_) Refill();
    return taken;
  }
  size_t Tell() const { return offset_ + (next_ - buffer_.data()); }
  const char* Peek4() const { return end_ - next_ >= 4 ? next_ : nullptr; }

  // RapidJSON names these, and calls them only to parse in place.
  char* PutBegin() { return nullptr; }
  void Put(char /*unused*/) {}
  size_t PutEnd(char* /*unused*/) { return 0; }

  bool at_end() const { return next_ == end_; }
  int64_t Line() const;  // Of the next byte, from 1.

  // Why the stream ended early, if it did.
  const absl::Status& status() const { return status_; }

 private:
  void Refill();

  gzFile file_;
  std::vector<char> buffer_;
  const char *next_, *end_;
  size_t offset_ = 0;  // Of the buffer in the stream.
  int64_t lines_ = 0;  // Before the buffer.
  absl::Status status_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_SOLVE_INFLATING_STREAM_H_
