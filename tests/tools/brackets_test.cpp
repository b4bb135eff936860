// Bracketed trees: how they are read, and the commands on them.

#include <tensordict/models/data/forests/brackets.h>
#include <tensordict/models/predictions.h>

#include <catch2/catch_approx.hpp>

#include <random>

#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::brackets_test {
namespace {

using Head = detail::BracketFormat::Head;

detail::Treebank read_bank(const std::string& text, Head head = Head::Label, const char* name = "trees.txt") {
  const TempDir dir;
  return detail::read_treebank(dir.write(name, text), {.head = head});
}

/// "label:word^parent" for each node.
std::string spelled_nodes(const detail::Treebank& bank) {
  std::string all;
  for (std::size_t row = 0; row < bank.parents.size(); ++row) {
    all += c10::str(row > 0 ? " " : "", bank.label_of[row] < 0 ? "" : bank.labels.text(bank.label_of[row]), ":",
                    bank.word_of[row] < 0 ? "" : bank.words.text(bank.word_of[row]), "^", bank.parents[row]);
  }
  return all;
}

/// Sums of the words "one" and "none", in which each phrase is `odd` or `even`, or else `_`.
struct Parities {
  Parities() {
    std::string text;
    for (int tree = 0; tree < 100; ++tree) text += phrase(2, true).second + "\n";
    dir.write("trees.mrg", text);
  }

  std::pair<bool, std::string> phrase(int levels, bool is_root) {
    bool odd = random() % 2 == 0;
    std::string parts = odd ? "one" : "none";
    if (levels > 0 && (is_root || random() % 2 == 0)) {
      const auto first = phrase(levels - 1, false), second = phrase(0, false);
      odd = first.first != second.first;
      parts = first.second + " " + second.second;
    }
    return {odd, c10::str("(", !is_root && random() % 4 == 0 ? "_" : odd ? "odd" : "even", " ", parts, ")")};
  }

  CliResult train(const std::string& run, std::vector<std::string> more = {}) const {
    more.insert(more.begin(), {"train", config, "--out", dir / run});
    return cli(more);
  }

  std::mt19937 random{0};
  TempDir dir;
  std::string config = dir.write("trees.yaml", R"(
data: {type: brackets, path: trees.mrg, lowercase: true}
model:
  type: sequential
  modules:
    - {type: embedding, in_keys: [token], out_keys: [x], embedding_dim: 8}
    - {type: tree_lstm, in_keys: [x], out_keys: [h], hidden_size: 16}
    - {type: linear, in_keys: [h], out_keys: [logits], out_features: 2}
loss: {type: cross_entropy, in_keys: [logits, label]}
optimizer: {lr: 0.03, schedule: constant}
train: {steps: 150, batch_size: 16, eval_every: 0, threads: 1}
)");
};

TEST_CASE("The first word of a bracket is its label, its token or a child") {
  CHECK(spelled_nodes(read_bank("(3 (2 a) (4 film))\n(NP the (_ old) dog)")) ==
        "3:^-1 2:a^0 4:film^0 NP:^-1 :the^3 :old^3 :dog^3");
  CHECK(spelled_nodes(read_bank("( MAX 2 ( NEG 4 ) )", Head::Token)) == ":MAX^-1 :2^0 :NEG^0 :4^2");
  CHECK(spelled_nodes(read_bank("((a b)())\n((c))", Head::None)) == ":^-1 :^0 :a^1 :b^1 :^0 :^-1 :^5 :c^6");
}

TEST_CASE("A treebank reads alike however it was saved") {
  const std::string expected = "S:^-1 NP:8\u00A01/2^0 VP:^0 V:runs^2 X:y^-1";
  for (const std::string text :
       {"(S (NP 8\u00A01/2) (VP (V runs)))\n(X y)\n",
        "\uFEFF(S\t(NP 8\u00A01/2)(VP (V runs))) \r\n\r\n\uFEFF(X \u00A0y)",
        "*x* Notice (C) 1995 *x*\n( (S \n    (NP 8\u00A01/2)\n\n    (VP (V runs) )))\n((X y))\n",
        "My trees\n# id = 1 :)\n(S\n(NP 8\u00A01/2)\n(VP\n(V runs)))\n(\n(X\ny)\n)",
        "tree\n(S (NP 8\u00A01/2) (VP (V runs)))\n(X y)"}) {
    CAPTURE(text);
    CHECK(spelled_nodes(read_bank(text)) == expected);
  }
  CHECK(read_bank("\n(a\n b)\n\n(c d)").lines == std::vector<int64_t>{2, 5});
}

TEST_CASE("A tree in a table takes its root's label from another column") {
  for (const std::string text : {"label\ttree\n9\t( MAX , 9 )\n7\t7\n",
                                 "Sums\r\n\r\nid,Tree,Label\r\n1,\"( MAX ,\r\n 9 )\", 9\r\n,,\r\n2,7,7"}) {
    CHECK(spelled_nodes(read_bank(text, Head::Token, "trees.csv")) == "9:MAX^-1 :,^0 :9^0 7:7^-1");
  }
  CHECK_ERROR(IoError, ":3: the column \"label\" is empty", read_bank("label\ttree\n1\t(a)\n\t(b)"));
  CHECK_ERROR(IoError, ":2: the tree that begins here lacks 1", read_bank("label\ttree\n1\t(a\n2\t(b))"));
  CHECK_ERROR(IoError, ":1: the header has no column \"tree\"", read_bank("label\tparse\n1\t(a)"));
  CHECK_ERROR(IoError, ":1: \"9\" is outside all brackets", read_bank("9\t( MAX 2 9 )"));
}

TEST_CASE("Unbalanced brackets name their line") {
  CHECK_ERROR(IoError, "trees.txt:2: the tree that begins here lacks", read_bank("(a b)\n(a (b c)\n(a b)\n(a b)"));
  CHECK_ERROR(IoError, ":1: the tree that begins here lacks", read_bank("(a (b c)\n(a b)\n(a b)"));
  CHECK_ERROR(IoError, ":3: the tree that begins here lacks", read_bank("( (a\n b))\n( (a\n (b c))\n( (a\n b))"));
  CHECK_ERROR(IoError, ":2: a \")\" closes no bracket", read_bank("(a b)\n(a b))\n(a b)"));
  CHECK_ERROR(IoError, ":2: a bracket opens after the tree has ended", read_bank("(a b)\n(a (b c)) (d e)"));
  CHECK_ERROR(IoError, ":1: \"a\" is outside", read_bank("a (b c))\n(a b)"));
  CHECK_ERROR(IoError, "there is no tree", read_bank("Nothing here\n\n"));
  // Together, these two mistakes balance.
  CHECK_ERROR(IoError, ":2: the tree that begins here lacks", read_bank("(a b)\n(a (b c)\n(a b)\n(a b))\n(a b)"));
}

TEST_CASE("A tree of a million levels is read") {
  constexpr int64_t kLevels = 1'000'000;
  const detail::Treebank bank = read_bank(std::string(kLevels, '(') + "a" + std::string(kLevels, ')'), Head::None);
  CHECK(at::tensor(bank.parents, at::kLong).equal(at::arange(-1, kLevels)));
}

TEST_CASE("A run on trees learns, scores another file, and predicts for each tree with its own vocabulary") {
  const Parities files;
  const TempDir& dir = files.dir;
  REQUIRE(files.train("run").err.empty());
  CHECK(read_summary(dir / "run")["accuracy"] == 1.0);

  // The words come in another order. The second root and one leaf are labelled wrongly.
  const auto test =
      dir.write("test.txt", "(odd (_ ONE) (odd none))\n\n(odd (odd one)\n (odd one))\n(even (_ none) (_ none))");
  const auto scores = nlohmann::json::parse(cli({"eval", dir / "run", "data.path=" + test.string(), "--json"}).out);
  CHECK(scores["rows"] == 3);
  CHECK(scores["accuracy"] == Catch::Approx(2.0 / 3));
  CHECK(scores["node_accuracy"] == Catch::Approx(4.0 / 6));

  std::filesystem::rename(dir / "trees.mrg", dir / "moved.mrg");
  const auto input = dir.write("new.ptb", read_text(test) + "\n(x (y two) (z one))");
  for (const char* batch : {"1", "3"}) {
    REQUIRE(cli({"run", dir / "run", "--input", input, "--output", dir / "out.csv", "--keys", "predicted_label",
                 "--batch-size", batch})
                .err.empty());
    CHECK(read_text(dir / "out.csv").starts_with("line,predicted_label\n1,odd\n3,even\n5,even\n6,"));
  }
  std::string warning;
  const Model model = open_model(dir / "run", {.warn = [&](const std::string& text) { warning = text; }});
  const TensorDict predictions = predict_table(model, input);
  CHECK(predictions.keys() == Keys{"predicted_label", "logits", "line"});
  CHECK(predictions.get("logits").sizes() == at::IntArrayRef{4, 2});
  CHECK_THAT(warning, Catch::Matchers::ContainsSubstring("1 of 8 words") &&
                          Catch::Matchers::ContainsSubstring("\"two\" on line 6"));
  predict_table(model, dir.write("new.csv", "id,tree\n7,(_ (_ one) (_ none))\n"), dir / "out.csv", {"predicted_label"});
  CHECK(read_text(dir / "out.csv") == "id,tree,predicted_label\n7,(_ (_ one) (_ none)),odd\n");
  check_refused(cli({"eval", dir / "run", "data.path=" + input.string()}), "new.ptb:6: the label \"x\" is none");
  check_refused(cli({"run", dir / "run", "--input", input, "--output", dir / "out.csv", "--compiled"}), "compiled");
}

TEST_CASE("A run on trees is extended exactly, and not on other trees") {
  const Parities files;
  REQUIRE(files.train("whole", {"train.steps=8"}).err.empty());
  REQUIRE(files.train("parts", {"train.steps=5"}).err.empty());
  REQUIRE(cli({"train", files.dir / "parts", "--extend", "3"}).err.empty());
  CHECK(equal(read_model(files.dir / "whole"), read_model(files.dir / "parts")));
  files.dir.write("trees.mrg", read_text(files.dir / "trees.mrg") + "(odd one)");
  check_refused(cli({"train", files.dir / "parts", "--extend", "3"}), "data");
}

TEST_CASE("Labels are classes, amounts or names, and never some of each") {
  const Parities files;
  const auto label_of = [&](const std::string& text, const std::string& labels = "auto") {
    files.dir.write("trees.mrg", text);
    return open_model(files.config, {.overrides = {"data.labels=" + labels}}).inputs.at("label");
  };
  CHECK(label_of("(4 a)\n(0 b)") == Spec{{}, at::kLong, 5});
  CHECK(label_of("(4 a)\n(-0.5 b)") == Spec{{}, at::kFloat});
  CHECK(label_of("(4 a)\n(4+ b)", "names") == Spec{{}, at::kLong, 2});
  CHECK_ERROR(Error, "trees.mrg:2: of the labels \"4+\"", label_of("(4 a)\n(4+ b)"));
  CHECK_ERROR(Error, "say what the first word of a bracket is", label_of("label\ttree\n1\t( MAX 1 )"));
}

TEST_CASE("The profile of a fold shows gathering, the levels and the cell") {
  const Parities files;
  const CliResult result = cli({"profile", files.config, "--batch-sizes", "4", "--repeats", "3"});
  REQUIRE(result.err.empty());
  for (const char* part : {"fold: gather", "fold: levels", "fold: cell"})
    CHECK_THAT(result.out, Catch::Matchers::ContainsSubstring(part));
  CHECK_THAT(result.out, Catch::Matchers::ContainsSubstring(".cell.state"));
  CHECK_THAT(result.out, !Catch::Matchers::ContainsSubstring("cell.cell"));
}

}  // namespace
}  // namespace tensordict::testing::brackets_test
