"""The public learner on a sequence classifier, and on examples of several samples."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaForSequenceClassification

from grpo import GRPOConfig, Learner, Sample
from grpo.cli import main
from grpo.models.classifier_policy import ClassifierPolicy
from grpo.models.packing import pack
from grpo.runtime.errors import RunError, UserError
from tests import tiny
from tests.runs import make_trainer

TEXTS = [[1, 2, 3, 4], [1, 2, 3, 5, 6], [9], [1, 2, 7, tiny.PAD, tiny.PAD]]


def make_learner(model, **settings):
    return Learner(model, GRPOConfig(precision="fp32", **settings), max_length=100)


def whole(ids, **fields):
    return Sample(ids, np.arange(len(ids)) == len(ids) - 1, **fields)


def plain_scores(model, texts=TEXTS):
    return torch.cat([model(torch.tensor([ids])).logits[0] for ids in texts])


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_classifier_learns_any_loss_of_its_scores(tmp_path, is_loaded):
    plain, _ = tiny.save_classifier(tmp_path)
    learner = make_learner(LlamaForSequenceClassification.from_pretrained(tmp_path) if is_loaded else tmp_path)
    samples = [whole(ids, arrays={"target": np.arange(len(ids))}) for ids in TEXTS]
    result = learner.forward_backward(samples, lambda scores, target: (scores - target).square())

    expected = plain_scores(plain)
    (expected - torch.tensor([len(ids) - 1 for ids in TEXTS])).square().sum().backward()
    assert learner.sharding.policy.fast
    assert result.metrics == {}
    torch.testing.assert_close(learner.scores(samples), expected.detach())
    assert tiny.relative_error(tiny.take_gradient(learner.model), tiny.take_gradient(plain)) < 1e-5


def test_a_classifier_that_reads_elsewhere_takes_the_plain_path_even_under_a_head_of_zeros(tmp_path, capsys):
    class LastTokenForSequenceClassification(LlamaForSequenceClassification):
        def forward(self, input_ids, **_):
            output = super().forward(input_ids)
            output.logits = self.score(self.model(input_ids).last_hidden_state[:, -1])
            return output

    tiny.save_classifier(tmp_path)
    model = LastTokenForSequenceClassification.from_pretrained(tmp_path)
    torch.nn.init.zeros_(model.score.weight)
    assert not make_learner(model).sharding.policy.fast
    assert "differ from its own" in capsys.readouterr().out


def test_a_gradient_that_is_made_again_reads_the_same_token_types(tmp_path):
    plain, _ = tiny.save_classifier(tmp_path, "bert", tokenizer=tiny.make_pair_tokenizer())
    learner = make_learner(tmp_path, optim={"max_grad_norm": 0})
    samples = [whole([1, 2, 3, 4], token_types=[0, 0, 1, 1])]
    learner.forward_backward(samples, lambda scores: scores)
    with pytest.raises(RunError, match="NaN"):
        learner.forward_backward(samples, lambda scores: scores * torch.nan)

    plain(torch.tensor([[1, 2, 3, 4]]), token_type_ids=torch.tensor([[0, 0, 1, 1]])).logits.sum().backward()
    assert learner.optim_step()["grad_norm"] == pytest.approx(tiny.take_gradient(plain).norm().item(), rel=1e-5)


@pytest.mark.parametrize("tokens", [1, 8, 100])
def test_a_language_models_loss_gets_an_examples_samples_together_and_in_order(tiny_model, tokens):
    sequences = [[1, 2, 9, 4], [5, 6, 7], [1, 2, 3, 4, 5], [1, 2, 8]]
    signs = [1.0, 1.0, -1.0, -1.0]
    samples = [
        Sample(ids, np.arange(len(ids)) > 1, {"sign": sign}, example=number % 2)
        for number, (ids, sign) in enumerate(zip(sequences, signs, strict=True))
    ]
    seen = []

    def pair_loss(logprobs, sign):
        seen.append(sign.tolist())
        return ((sign * logprobs).sum().square() / len(sign)).expand(len(sign))

    learner = make_learner(tiny_model, optim={"tokens_per_micro_batch": tokens})
    learner.forward_backward(samples, pair_loss)
    assert sorted(seen) == [[1, -1], [1, 1, -1, -1, -1]]

    plain = AutoModelForCausalLM.from_pretrained(tiny_model)
    totals = [tiny.plain_logprobs(plain, ids[:2], ids[2:]).sum() for ids in sequences]
    ((totals[0] - totals[2]).square() + (totals[1] - totals[3]).square()).backward()
    assert tiny.relative_error(tiny.take_gradient(learner.model), tiny.take_gradient(plain)) < 1e-5


@pytest.mark.parametrize("budget", [0, 6, 12, 30])
def test_micro_batches_part_no_example_and_exceed_the_budget_only_for_one(budget):
    generator = np.random.default_rng(0)
    sequences = [generator.integers(2, size=generator.integers(2, 7), dtype=np.int32) for _ in range(60)]
    samples = [whole(ids, example=int(generator.integers(25))) for ids in sequences]
    batches = pack(samples, budget)
    examples = [{sample.example for sample in batch.samples} for batch in batches]
    assert sorted(index for batch in batches for index in batch.indices) == list(range(60))
    assert sum(map(len, examples)) == len({sample.example for sample in samples})
    assert all(len(own) == 1 or len(batch.tree.ids) <= budget for own, batch in zip(examples, batches, strict=True))


def test_one_example_that_does_not_fit_in_memory_is_an_error(tmp_path, monkeypatch):
    tiny.save_classifier(tmp_path)
    learner = make_learner(tmp_path)

    def run_out(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ClassifierPolicy, "forward", run_out)
    with pytest.raises(RunError, match="ran out of memory"):
        learner.forward_backward([whole(ids, example=0) for ids in TEXTS], lambda scores: scores)


def test_each_kind_of_model_refuses_what_is_for_the_other(tiny_model, tmp_path, capsys):
    tiny.save_classifier(tmp_path / "model")
    classifier = make_learner(tmp_path / "model")
    classifier.save(tmp_path / "checkpoint")
    language_model = make_learner(tiny_model)
    mistakes = {
        r"Call scores\(\)": lambda: classifier.logprobs([whole([1, 2])]),
        "writes no text": lambda: classifier.sample(["Why?"]),
        "last id alone": lambda: classifier.scores([Sample([1, 2, 3], [0, 1, 1])]),
        "needs 'logprobs'": lambda: classifier.forward([whole([1, 2])], lambda logprobs: logprobs),
        r"Call logprobs\(\)": lambda: language_model.scores([whole([1, 2])]),
        "only a sequence classifier reads": lambda: language_model.logprobs([whole([1, 2], token_types=[0, 1])]),
        "not a causal language model": lambda: make_trainer(str(tmp_path / "model"), tmp_path / "run").train(),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UserError, match=message):
            mistake()
    flags = ["--data.path", "builtin:sums", "--output_dir", str(tmp_path / "eval")]
    assert main(["eval", "--model", str(tmp_path / "checkpoint"), *flags]) == 2
    assert "is a sequence classifier" in capsys.readouterr().err
