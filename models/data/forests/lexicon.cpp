#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/data/forests/lexicon.h>
#include <tensordict/models/data/table/csv.h>
#include <tensordict/models/data/table/numbers.h>

#include <ATen/ATen.h>

#include <cfloat>
#include <map>

namespace tensordict::detail {
namespace {

/// In the order of Lexicon::Labels.
constexpr std::array<std::string_view, 4> kLabelSorts{"none", "whole", "real", "names"};

/// A comma is never part of one, since nothing would tell decimals from thousands.
std::optional<double> label_number(const std::string& text) {
  const std::optional<double> number = text.find(',') == std::string::npos ? read_number(text, '.') : std::nullopt;
  return number && std::abs(*number) <= FLT_MAX ? number : std::nullopt;
}

bool is_whole_label(double number) { return number == std::floor(number) && std::abs(number) < 0x1p53; }

/// How often each word is there, under the spelling by which it is looked up.
std::map<std::string, int64_t> spelled_counts(const Words& words, const std::vector<int64_t>& counts, bool lowercase) {
  std::map<std::string, int64_t> totals;
  for (int64_t word = 0; word < words.size(); ++word)
    totals[lowercase ? fold_name(words.text(word)) : words.text(word)] += counts[word];
  return totals;
}

template <class T>
at::Tensor look_up_nodes(const std::vector<int64_t>& numbers, const std::vector<T>& values) {
  std::vector<T> found;
  found.reserve(numbers.size());
  for (const int64_t number : numbers) found.push_back(number == Words::kNone ? 0 : values[number]);
  return at::tensor(found, c10::CppTypeToScalarType<T>::value);
}

}  // namespace

std::optional<Lexicon> Lexicon::from_schema(const std::string& schema) {
  const Json whole = Json::parse(schema, nullptr, /*allow_exceptions=*/false);
  if (!whole.is_object() || !whole.contains("brackets")) return std::nullopt;
  try {
    const Json& own = whole["brackets"];
    const auto sort = std::ranges::find(kLabelSorts, own.at("labels").get<std::string>()) - kLabelSorts.begin();
    return Lexicon{own.at("lowercase"), own.at("words"),   static_cast<Labels>(sort % std::ssize(kLabelSorts)),
                   own.at("names"),     own.at("classes"), own.at("positions")};
  } catch (const Json::exception& error) {
    fail<IoError>("the checkpoint's record of the vocabulary is damaged: ", error.what());
  }
}

std::string Lexicon::schema() const {
  return dump_json({{"brackets",
                     {{"lowercase", lowercase},
                      {"words", words},
                      {"labels", kLabelSorts.at(static_cast<std::size_t>(sort))},
                      {"names", names},
                      {"classes", classes},
                      {"positions", positions}}}});
}

void Lexicon::learn_words(const Treebank& bank, const std::vector<int64_t>& counts, int64_t least) {
  for (const auto& [word, count] : spelled_counts(bank.words, counts, lowercase)) {
    if (count >= least) words.push_back(word);
  }
}

void Lexicon::learn_labels(const Treebank& bank, bool are_names) {
  const Words& all = bank.labels;
  std::optional<int64_t> first_number, first_name;
  bool are_whole = true;
  for (int64_t label = 0; label < all.size(); ++label) {
    const std::optional<double> number = are_names ? std::nullopt : label_number(all.text(label));
    std::optional<int64_t>& first = number ? first_number : first_name;
    first = first.value_or(label);
    are_whole = are_whole && number && is_whole_label(*number);
    if (!number) names.push_back(all.text(label));
  }
  if (first_number && first_name) {
    const auto [earlier, later] = std::minmax(*first_number, *first_name);
    fail<IoError>(bank.file, ":", all.first_line(later), ": of the labels ", quote(all.text(later)), " and, on line ",
                  all.first_line(earlier), ", ", quote(all.text(earlier)),
                  " only one is a number; correct it, or set data.labels=names");
  }
  std::ranges::sort(names);
  classes = std::ssize(names);
  sort = first_name ? Labels::Names : !first_number ? Labels::None : are_whole ? Labels::Whole : Labels::Real;
}

at::Tensor Lexicon::tokens(const Treebank& bank, const std::vector<int64_t>& counts, int64_t least,
                           const Warn& warn) const {
  std::unordered_map<std::string_view, int64_t> known;
  for (int64_t token = kFirstWord; const std::string& word : words) known.emplace(word, token++);
  std::vector<int64_t> token_of;
  std::optional<int64_t> first_unknown;
  int64_t unknown = 0, total = 0;
  for (int64_t word = 0; word < bank.words.size(); ++word) {
    const auto found = known.find(lowercase ? fold_name(bank.words.text(word)) : bank.words.text(word));
    token_of.push_back(found == known.end() ? kUnknown : found->second);
    total += counts[word];
    if (found != known.end() || counts[word] < least) continue;
    unknown += counts[word];
    first_unknown = first_unknown.value_or(word);
  }
  if (first_unknown) {
    warn(c10::str(bank.file, ": ", unknown, " of ", total, " words are not in the model's vocabulary, and are read as ",
                  "unknown; the first is ", quote(bank.words.text(*first_unknown)), " on line ",
                  bank.words.first_line(*first_unknown)));
  }
  return look_up_nodes(bank.word_of, token_of);
}

at::Tensor Lexicon::labels(const Treebank& bank) const {
  std::vector<double> values;
  for (int64_t label = 0; label < bank.labels.size(); ++label) {
    const std::string& text = bank.labels.text(label);
    const auto refuse = [&](const std::string& reason) {
      fail<IoError>(bank.file, ":", bank.labels.first_line(label), ": the label ", quote(text), reason);
    };
    if (sort == Labels::Names) {
      const auto found = std::ranges::lower_bound(names, text);
      if (found == names.end() || *found != text)
        refuse(" is none that the model was trained on" + suggest(text, names));
      values.push_back(static_cast<double>(found - names.begin()));
      continue;
    }
    const std::optional<double> number = label_number(text);
    if (!number || (sort == Labels::Whole && !is_whole_label(*number))) {
      refuse(c10::str(" is no ", sort == Labels::Whole ? "whole " : "", "number, as those of the training data were"));
    }
    values.push_back(number.value_or(0));
  }
  return look_up_nodes(bank.label_of, values).to(sort == Labels::Real ? at::kFloat : at::kLong);
}

}  // namespace tensordict::detail
