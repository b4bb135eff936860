#include <tensordict/models/runs.h>
#include <tensordict/tools/commands/model_arguments.h>

#include <iostream>

namespace tensordict::detail {

Command profile_command() {
  struct Arguments : ModelArguments {
    ProfileOptions options{.batch_sizes = {}};
    bool json = false;
    std::string trace;
  };
  const auto arguments = std::make_shared<Arguments>();
  return {
      "profile", "Find where the time goes: in the data, in each part of the model, or in the optimizer",
      "profile configs/tree_transformer.yaml --batch-sizes 16,256",
      arguments->with_model(
          "train.threads=1",
          {{"--batch-sizes", &arguments->options.batch_sizes, "Such as 16,256; by default, around train.batch_size"},
           {"--repeats", &arguments->options.repeats, "The most samples in one measurement (200)"},
           {"--seconds", &arguments->options.seconds, "How long one measurement may take (1)"},
           {"--compiled", &arguments->options.compiled, "Profile inference, with the compiled model beside it"},
           {"--json", &arguments->json, "Print JSON in place of tables"},
           {"--trace", &arguments->trace, "Write the samples and their parts to this file as a Chrome trace"}}),
      [arguments](const Registry& registry) {
        check_output(arguments->trace, {arguments->path()}, arguments->overrides);
        const Recipe recipe = arguments->recipe(registry);
        use_threads(recipe.threads());
        const Profile result = recipe.profile(arguments->options, arguments->trace);
        std::cout << (arguments->json ? to_json(result) : to_table(result));
      }};
}

}  // namespace tensordict::detail
