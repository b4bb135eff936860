#include <tensordict/core/io/protobuf.h>
#include <tensordict/models/train/run/tensorboard.h>

#include <bit>
#include <chrono>

namespace tensordict::detail {
namespace {

/// CRC-32C, rotated and offset as TFRecord has it.
std::string masked_checksum(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1U ^ (crc % 2 == 1 ? 0x82F63B78U : 0U);
  }
  return raw_bytes(std::rotr(~crc, 15) + 0xA282EAD8U);
}

std::chrono::microseconds since_1970() {
  return std::chrono::duration_cast<std::chrono::microseconds>(std::chrono::system_clock::now().time_since_epoch());
}

// Event: wall_time = 1, step = 2, and one of file_version = 3, summary = 5 and session_log = 7.
std::string framed_event(int64_t step, const std::string& what) {
  const std::string event =
      double_field(1, std::chrono::duration<double>(since_1970()).count()) + integer_field(2, step) + what;
  const std::string length = raw_bytes<std::uint64_t>(event.size());
  return length + masked_checksum(length) + event + masked_checksum(event);
}

}  // namespace

std::string event_file_name() {
  std::string stamp = std::to_string(since_1970().count());
  return std::string(kEventFilePrefix) + stamp.insert(stamp.size() - 6, ".");
}

std::string opening_events(int64_t first_step) {
  // SessionLog: status = 1, where START is 1.
  return framed_event(0, bytes_field(3, "brain.Event:2")) +
         framed_event(first_step, bytes_field(7, integer_field(1, 1)));
}

std::string scalar_event(int64_t step, const Metrics& metrics) {
  // Summary: value = 1, each with tag = 1 and simple_value = 2.
  std::string summary;
  for (const auto& [name, value] : metrics) {
    summary += bytes_field(1, bytes_field(1, name) + float_field(2, static_cast<float>(value)));
  }
  return framed_event(step, bytes_field(5, summary));
}

}  // namespace tensordict::detail
