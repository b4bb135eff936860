// The data type `brackets`: a treebank, or a table with a column of trees.

#include <tensordict/core/support/message.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/data/forests/lexicon.h>
#include <tensordict/models/data/forests/source.h>
#include <tensordict/models/data/held_out.h>
#include <tensordict/models/data/sources.h>

#include <ATen/ATen.h>

namespace tensordict::detail {
namespace {

struct BracketOptions {
  BracketFormat format{};
  std::string labels = "auto";
  bool lowercase = false;
  int64_t min_count = 1;
};

Fields bracket_fields(BracketOptions& o) {
  return {
      Field("head", o.format.head, "What the first word of a bracket is. It must be given if a column has the labels.")
          .choices("label token none"),
      Field("columns", "In a table, the names of the `tree` column and of that with each root's `label`.")
          .otherwise("those two words"),
      Field("labels", o.labels, "`names` takes numbers as names too.").choices("auto names"),
      Field("lowercase", o.lowercase, "Whether words that differ only in case are one."),
      Field("min_count", o.min_count, "A word that the training trees have less often is read as unknown.").at_least(1),
      delimiter_field(o.format.table.delimiter),
      encoding_field(o.format.table.encoding)};
}

/// With blanks for the tokens, which depend on the trees that are held out.
TensorDict forest_of_bank(const Treebank& bank, const Lexicon& lexicon) {
  const at::Tensor parents = at::tensor(bank.parents, at::kLong);
  TensorDict forest({{"token", at::zeros_like(parents)}, {"parent", parents}}, parents.sizes());
  if (lexicon.sort == Lexicon::Labels::None) return forest;
  return forest.set("label", lexicon.labels(bank))
      .set("labelled", at::tensor(bank.label_of, at::kLong) != Words::kNone);
}

std::string hash_of_bank(const Treebank& bank) {
  BulkHash hash;
  for (const auto* column : {&bank.parents, &bank.word_of, &bank.label_of}) {
    hash.add(std::string_view(reinterpret_cast<const char*>(column->data()), column->size() * sizeof(int64_t)));
  }
  for (const Words* words : {&bank.words, &bank.labels}) {
    for (int64_t word = 0; word < words->size(); ++word) hash.add(words->text(word));
  }
  return hash.str();
}

class BracketSource final : public ForestSource {
 public:
  BracketSource(const DataConfig& config, const Treebank& bank, Lexicon lexicon, int64_t least, bool is_inherited)
      : ForestSource(bank.file, forest_of_bank(bank, lexicon), read_split(config), &config),
        lines_(bank.lines),
        fingerprint_(hash_of_bank(bank)) {
    // Held-out trees have unknown words, as new ones will.
    std::vector<int64_t> counts(bank.words.size());
    for (const int64_t tree : std::span(order_).first(kept_ > 0 ? kept_ : order_.size())) {
      for (const int64_t row : trees_.rows(tree)) {
        if (bank.word_of[row] != Words::kNone) ++counts[bank.word_of[row]];
      }
    }
    if (!is_inherited) lexicon.learn_words(bank, counts, least);
    trees_.forest().get("token").copy_(lexicon.tokens(bank, counts, least, config.warn));
    specs_["token"].classes = Lexicon::kFirstWord + std::ssize(lexicon.words);
    specs_["position"].classes = lexicon.positions = std::max(lexicon.positions, specs_["position"].classes);
    if (specs_.contains("label") && specs_["label"].classes > 0) {
      specs_["label"].classes = lexicon.classes = std::max(lexicon.classes, specs_["label"].classes);
    }
    label_names_ = lexicon.names;
    schema_ = lexicon.schema();
  }

  std::string locate_row(int64_t row) const override { return c10::str("line ", lines_[order_[kept_ + row]]); }
  std::string schema() const override { return schema_; }
  std::string fingerprint() const override { return fingerprint_; }

 private:
  std::vector<int64_t> lines_;
  std::string fingerprint_;
  std::string schema_;
};

}  // namespace

BracketFormat read_bracket_format(const DataConfig& config) {
  BracketFormat format = read_fields(config, bracket_fields).format;
  const Config columns = config.section("columns");
  format.tree_column = columns.get("tree", format.tree_column);
  format.needs_label_column = columns.has("label");
  format.label_column = columns.get("label", format.label_column);
  return format;
}

std::shared_ptr<DataSource> make_bracket_data(const DataConfig& config) {
  const BracketOptions options = read_fields(config, bracket_fields);
  const Treebank bank = read_treebank(data_path(config, "a file of bracketed trees"), read_bracket_format(config));
  if (bank.has_label_column && !config.has("head")) {
    config.fail("head", "the labels are in a column, so say what the first word of a bracket is: token, label or none");
  }
  const std::optional<Lexicon> inherited = Lexicon::from_schema(config.schema);
  Lexicon lexicon = inherited.value_or(Lexicon{.lowercase = options.lowercase});
  if (lexicon.sort == Lexicon::Labels::None) lexicon.learn_labels(bank, options.labels == "names");
  return std::make_shared<BracketSource>(config, bank, std::move(lexicon), options.min_count, inherited.has_value());
}

TypeInfo bracket_info() {
  BracketOptions options;
  DataOptions split;
  return {
      "Random whole trees of a [treebank](forests.md#bracketed-trees), such as `(3 (2 a) (4 film))`. A batch is a "
      "forest "
      "of `token`, `parent`, `position`, `label` and `labelled`.",
      Fields{path_field("Trees alone, or a table with a column of them.")} + bracket_fields(options) +
          forest_fields(split),
      "data: {type: brackets, path: trees.txt}"};
}

}  // namespace tensordict::detail
