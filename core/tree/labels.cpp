#include <tensordict/core/support/message.h>
#include <tensordict/core/tree/labels.h>

#include <bit>
#include <charconv>

namespace tensordict {

using namespace detail;

static_assert(std::endian::native == std::endian::little, "short names are unpacked from their low bytes first");

Label::Label(std::string_view name) {
  if (name.empty()) fail<KeyError>("a label cannot be empty");
  if (const std::optional<int64_t> number = canonical_integer(name)) {
    number_ = *number;
  } else {
    name_ = name;
  }
}

int64_t Label::integer() const {
  if (!is_integer()) fail<TypeError>("the label ", quote(name_), " is a name, not an integer");
  return number_;
}

std::optional<int64_t> detail::canonical_integer(std::string_view name) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(name.begin(), name.end(), number);
  if (error != std::errc() || end != name.end()) return std::nullopt;
  const bool leading_zero = name[name[0] == '-' ? 1 : 0] == '0' && name.size() > 1;
  return leading_zero ? std::nullopt : std::optional(number);
}

PackedLabel LabelPool::find(const std::string& name) const {
  if (const std::optional<int64_t> number = canonical_integer(name)) return {*number};
  if (name.size() <= PackedLabel::kLongest) return PackedLabel::of_short(name);
  const auto found = codes_.find(name);
  return {found != codes_.end() ? found->second : -1, PackedLabel::kInterned};
}

PackedLabel LabelPool::acquire(const Label& label) {
  PackedLabel packed = find(label);
  if (packed.sort != PackedLabel::kInterned) return packed;
  if (packed.code < 0) {
    packed.code = next_code_++;
    codes_.emplace(label.str(), packed.code);
    names_.emplace(packed.code, Name{label.str()});
  }
  ++names_.at(packed.code).uses;
  return packed;
}

void LabelPool::release(PackedLabel label) {
  if (label.sort != PackedLabel::kInterned) return;
  const auto name = names_.find(label.code);
  if (--name->second.uses > 0) return;
  codes_.erase(name->second.text);
  names_.erase(name);
}

Label LabelPool::unpack(PackedLabel label) const {
  if (label.sort == PackedLabel::kInteger) return label.code;
  if (label.sort == PackedLabel::kInterned) return names_.at(label.code).text;
  const std::string_view bytes(reinterpret_cast<const char*>(&label.code), sizeof(label.code));
  if (label.sort < 4) return bytes.substr(0, label.sort);
  return std::string(bytes.substr(0, label.sort - 4)).append(bytes.substr(4));
}

}  // namespace tensordict
