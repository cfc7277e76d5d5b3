// Protobuf's wire format, where parsing a whole message would be unsafe or slow.

#ifndef MESHPLAN_SERVER_REQUESTS_WIRE_H_
#define MESHPLAN_SERVER_REQUESTS_WIRE_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "server/requests/limits.h"

namespace meshplan {

// Parses a caller's bytes, once it has counted a graph's nodes and inputs, and the fields at
// any depth. An empty node is 2 bytes on the wire, and over 100 in memory.
absl::Status Parse(std::string_view bytes, const RequestLimits& limits,
                   google::protobuf::Message& message);

// The bytes of a message's field that holds `inner`. Joining the bytes of messages merges them, so
// stored ones can be sent without being parsed.
std::string AsField(int number, std::string_view inner);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_REQUESTS_WIRE_H_
