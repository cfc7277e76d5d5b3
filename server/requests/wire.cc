#include "server/requests/wire.h"

#include "core/base/status.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "meshplan/v1/graph.pb.h"

namespace meshplan {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;
using Wire = google::protobuf::internal::WireFormatLite;

struct Counts {
  int64_t fields = 0, nodes = 0, inputs = 0;
};

// False if the bytes are malformed, or nested too deeply. `type` is null inside an unknown group.
bool Count(CodedInputStream& in, const Descriptor* type, Counts& counts) {
  if (!in.IncrementRecursionDepth()) return false;
  const bool is_graph = type == v1::Graph::descriptor();
  while (const uint32_t tag = in.ReadTag()) {
    ++counts.fields;
    const int number = Wire::GetTagFieldNumber(tag);
    const auto* field = type != nullptr ? type->FindFieldByNumber(number) : nullptr;
    const Wire::WireType wire_type = Wire::GetTagWireType(tag);
    if (wire_type == Wire::WIRETYPE_END_GROUP) break;
    if (wire_type == Wire::WIRETYPE_START_GROUP) {
      if (!Count(in, nullptr, counts)) return false;
    } else if (wire_type == Wire::WIRETYPE_LENGTH_DELIMITED && field && field->message_type()) {
      counts.nodes += is_graph && number == v1::Graph::kNodesFieldNumber;
      counts.inputs += is_graph && number == v1::Graph::kInputsFieldNumber;
      const CodedInputStream::Limit outer = in.ReadLengthAndPushLimit();
      if (!Count(in, field->message_type(), counts)) return false;
      in.PopLimit(outer);
    } else if (!Wire::SkipField(&in, tag)) {
      return false;
    }
  }
  in.DecrementRecursionDepth();
  return true;
}

}  // namespace

absl::Status Parse(std::string_view bytes, const RequestLimits& limits,
                   google::protobuf::Message& message) {
  CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                      static_cast<int>(bytes.size()));
  Counts counts;
  const bool is_well_formed = Count(in, message.GetDescriptor(), counts);
  RETURN_IF_ERROR(CheckLimit("the size of graph.nodes", counts.nodes, limits.graph.nodes));
  RETURN_IF_ERROR(CheckLimit("the size of graph.inputs", counts.inputs, limits.graph.inputs));
  RETURN_IF_ERROR(CheckLimit("the number of fields in the request", counts.fields, limits.fields));
  if (is_well_formed && message.ParseFromString(bytes)) return absl::OkStatus();
  return Invalid("the message is no valid ", message.GetTypeName(),
                 ": it is malformed, nested too deeply, or has text that is not UTF-8");
}

std::string AsField(int number, std::string_view inner) {
  uint8_t header[16];
  uint8_t* end = Wire::WriteTagToArray(number, Wire::WIRETYPE_LENGTH_DELIMITED, header);
  end = CodedOutputStream::WriteVarint64ToArray(inner.size(), end);
  return absl::StrCat(std::string_view(reinterpret_cast<char*>(header), end - header), inner);
}

}  // namespace meshplan
