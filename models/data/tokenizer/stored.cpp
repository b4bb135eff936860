#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/tokenizer/bpe.h>
#include <tensordict/models/data/tokenizer/builtin.h>
#include <tensordict/models/data/tokenizer/characters.h>

namespace tensordict::detail {

TokenizerPtr tokenizer_from_json(const std::string& json, const Registry& registry) {
  constexpr std::string_view kOwner = "the vocabulary";
  const Json object = parse_json_object(json).value;
  const auto type = json_member(object, "type", Json::value_t::string, kOwner).get<std::string>();
  if (const auto* factory = registry.find<Tokenizer>(type)) return (*factory)(json);
  try {
    if (type == "bpe") return make_bpe(object);
  } catch (const std::exception& error) {
    fail<IoError>("the stored tokenizer is damaged: ", error.what());
  }
  if (type != "characters") return nullptr;
  return std::make_shared<CharacterTokenizer>(
      decode_utf8(json_member(object, "alphabet", Json::value_t::string, kOwner).get<std::string>(), kOwner),
      json_member(object, "end_token", Json::value_t::boolean, kOwner).get<bool>(), object.contains("nfc"));
}

bool keeps_tokens(const Tokenizer& tokenizer, const Tokenizer& old) {
  if (tokenizer.size() < old.size()) return false;
  for (int64_t token = 0; token < old.size(); ++token) {
    if (tokenizer.decode({&token, 1}) != old.decode({&token, 1})) return false;
  }
  return true;
}

}  // namespace tensordict::detail
