"""A training script in the shape of TRL's examples. Only the import of `GRPOTrainer` is ours."""

from datasets import load_dataset
from trl import GRPOConfig, ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config
from trl.rewards import think_format_reward

from grpo import GRPOTrainer


def low_ids(completion_ids, **_):
    return [-sum(ids) / len(ids) / 260 for ids in completion_ids]


def main():
    parser = TrlParser((ScriptArguments, GRPOConfig, ModelConfig))
    script, training, modelling = parser.parse_args_and_config()
    training.model_init_kwargs = {
        "revision": modelling.model_revision,
        "trust_remote_code": training.trust_remote_code,
        "attn_implementation": modelling.attn_implementation,
        "dtype": modelling.dtype,
    }
    splits = load_dataset(script.dataset_name, name=script.dataset_config, cache_dir="cache")
    trainer = GRPOTrainer(
        model=modelling.model_name_or_path,
        reward_funcs=[low_ids, think_format_reward],
        args=training,
        train_dataset=splits[script.dataset_train_split],
        eval_dataset=None if training.eval_strategy == "no" else splits[script.dataset_test_split],
        quantization_config=get_quantization_config(modelling),
        peft_config=get_peft_config(modelling),
    )
    result = trainer.train(resume_from_checkpoint=training.resume_from_checkpoint)
    trainer.log_metrics("train", result.metrics)
    trainer.save_metrics("train", result.metrics)
    trainer.save_state()
    if training.do_eval:
        trainer.save_metrics("eval", trainer.evaluate())
    trainer.save_model(training.output_dir)
    if trainer.accelerator.is_main_process:
        trainer.create_model_card(dataset_name=script.dataset_name)
    trainer.accelerator.print(f"Finished on {trainer.accelerator.num_processes} of them.")
    trainer.end()


if __name__ == "__main__":
    main()
