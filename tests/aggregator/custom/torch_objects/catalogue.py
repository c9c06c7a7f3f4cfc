"""How to make each of torchmetrics' metric classes, and the data to give it."""

import importlib
import inspect
import pkgutil
from functools import cache
from typing import NamedTuple

import torch
import torchmetrics
from torchmetrics import classification, regression
from torchmetrics.functional.audio import signal_noise_ratio

N, CLASSES = 23, 4  # three ranks pad 23 samples with a repeat

BASES = {"Metric", "BaseAggregator", "RetrievalMetric", "WrapperMetric"}
REFUSED = {"PeakSignalNoiseRatioWithBlockedEffect", "Running", "RunningMean", "RunningSum"}
TAKES_A_MODEL = {"PerceptualPathLength"}
NEEDS_A_DOWNLOAD = {
    "ARNIQA",
    "BERTScore",
    "CLIPImageQualityAssessment",
    "CLIPScore",
    "DeepImageStructureAndTextureSimilarity",
    "DeepNoiseSuppressionMeanOpinionScore",
    "InfoLM",
    "LearnedPerceptualImagePatchSimilarity",
    "NonIntrusiveSpeechQualityAssessment",
}
NEEDS_A_PACKAGE = {
    "ClusterAccuracy",  # torch_linear_assignment
    "CompleteIntersectionOverUnion",  # torchvision
    "DistanceIntersectionOverUnion",  # torchvision
    "GeneralizedIntersectionOverUnion",  # torchvision
    "IntersectionOverUnion",  # torchvision
    "MeanAveragePrecision",  # torchvision
    "PerceptualEvaluationSpeechQuality",  # pesq
    "ShortTimeObjectiveIntelligibility",  # pystoi
    "SpeechReverberationModulationEnergyRatio",  # gammatone
    "VideoMultiMethodAssessmentFusion",  # vmaf_torch
}


@cache
def classes():
    """Every public subclass of `Metric` in the library, by name."""
    found = {}
    for module in pkgutil.walk_packages(torchmetrics.__path__, "torchmetrics."):
        if ".functional" not in module.name and "._" not in module.name:
            for name, one in vars(importlib.import_module(module.name)).items():
                is_metric = inspect.isclass(one) and issubclass(one, torchmetrics.Metric)
                if is_metric and one.__module__ == module.name and not name.startswith("_"):
                    found[name] = one
    return found


def runnable():
    left_out = BASES | REFUSED | TAKES_A_MODEL | NEEDS_A_DOWNLOAD | NEEDS_A_PACKAGE
    return [name for name in classes() if name not in left_out]


class Data(NamedTuple):
    """What the job logs, and the arguments of each `update` that it would make on one process."""

    columns: dict
    updates: list
    task: str = "none"


def pair(pred, target, name="pred", task="none"):
    return Data({name: pred, "target": target}, [(pred, target)], task)


def named(**columns):
    return Data(columns, [tuple(columns.values())])


def sentences():
    words = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran"]
    truth = torch.randint(len(words), (N, 7))
    guess = torch.where(torch.rand(N, 7) < 0.2, 0, truth)
    return ([" ".join(words[at] for at in row) for row in rows] for rows in (guess, truth))


def pictures(*shape):
    truth = torch.rand(*shape)
    return (truth + 0.2 * torch.rand(*shape)).clamp(0, 1), truth


@cache
def datasets():
    torch.manual_seed(0)
    labels, bits = torch.arange(N) % CLASSES, torch.randint(2, (N, CLASSES))
    logits = torch.randn(N, CLASSES) + torch.eye(CLASSES)[labels] + bits
    logits[:8] = torch.rand(8, CLASSES)  # a first chunk that would pass for probabilities
    binary = pair(logits[:, 0], bits[:, 0], "logits", "classification")
    groups = (torch.arange(N) < 9).long()
    numbers = pair(*(one + 0.1 for one in pictures(N)), task="regression")
    said, truth = sentences()
    references = [[one, "a dog sat"][: 1 + at % 2] for at, one in enumerate(truth)]
    answers = [{"prediction_text": one, "id": str(at)} for at, one in enumerate(said)]
    questions = [{"answers": {"text": one}, "id": str(at)} for at, one in enumerate(references)]
    maps = torch.randint(CLASSES, (2, N, 6, 6))
    fake, real = pictures(N, 3, 16, 16)
    sharp = {"ms": torch.rand(N, 3, 16, 16), "pan": torch.rand(N, 3, 32, 32)}
    sharp["pan_lr"] = torch.rand(N, 3, 16, 16)
    queries, scores = torch.arange(N)[:, None].expand(N, CLASSES), torch.rand(N, CLASSES)
    heads = {"age": numbers.columns, "sex": binary.columns}
    by_head = [{"age": numbers.updates[0][at], "sex": binary.updates[0][at]} for at in (0, 1)]
    return {
        "binary": binary,
        "multiclass": pair(logits, labels, "logits", "classification"),
        "multilabel": pair(logits, bits, "logits", "multilabel"),
        "fairness": named(**binary.columns, groups=groups),
        "labels": pair(logits.argmax(1), labels, task="classification"),
        "numbers": numbers,
        "vectors": pair(*pictures(N, 3), task="regression"),
        "ensembles": pair(torch.rand(N, 5), torch.rand(N)),
        "distributions": named(p=logits.softmax(1), q=scores.softmax(1)),
        "values": named(value=logits[:, 0]),
        "clusters": named(data=logits, labels=labels),
        "ratings": named(ratings=torch.stack([labels, 3 - labels], 1)),
        "text": pair(said, truth, task="text"),
        "references": pair(said, references, task="text"),
        "answers": Data({"pred": said, "target": references}, [(answers, questions)], "text"),
        "tokens": pair(torch.randn(N, 5, 7), torch.randint(7, (N, 5)), "logits", "tokens"),
        "maps": Data(pair(*maps.byte()).columns, [tuple(maps)], "segmentation"),
        "segments": pair(*torch.stack([maps // 2, maps % 2], -1)),
        "images": pair(fake, real),
        "grey": pair(*pictures(N, 1, 48, 48)),
        "sharpened": pair(torch.rand(N, 3, 32, 32), sharp),
        "generated": Data({"pred": fake}, [(fake,)]),
        "real or not": Data({"pred": fake, "target": real}, [(real, True), (fake, False)]),
        "sound": pair(*pictures(N, 2, 64)),
        "spectra": pair(*pictures(N, 5, 4, 2)),
        "points": pair(*pictures(N, 5, 3)),
        "queries": Data({"scores": scores, "relevance": bits}, [(scores, bits, queries)]),
        "heads": Data(heads, [tuple(by_head)]),
    }


class Features(torch.nn.Module):
    """Takes the place of Inception, whose weights are a download."""

    num_features = 3

    def forward(self, images):
        return images.float()[:, :, 0, 0]


_DATA_BY_PACKAGE = {
    "aggregation": "values",
    "audio": "sound",
    "classification": "multiclass",
    "clustering": "labels",
    "detection": "segments",
    "image": "images",
    "multimodal": "points",
    "nominal": "labels",
    "regression": "numbers",
    "retrieval": "queries",
    "segmentation": "maps",
    "shape": "points",
    "text": "text",
    "wrappers": "binary",
    "metric": "binary",
}
_DATA_BY_CLASS = {
    "fairness": "BinaryFairness BinaryGroupStatRates",
    "vectors": "CosineSimilarity MultioutputWrapper",
    "ensembles": "ContinuousRankedProbabilityScore",
    "distributions": "KLDivergence JensenShannonDivergence",
    "clusters": "CalinskiHarabaszScore DaviesBouldinScore DunnIndex",
    "ratings": "FleissKappa",
    "references": "BLEUScore SacreBLEUScore CHRFScore ExtendedEditDistance ROUGEScore "
    "TranslationEditRate",
    "answers": "SQuAD",
    "tokens": "Perplexity",
    "grey": "VisualInformationFidelity MultiScaleStructuralSimilarityIndexMeasure",
    "sharpened": "SpatialDistortionIndex QualityWithNoReference",
    "generated": "TotalVariation InceptionScore",
    "real or not": "FrechetInceptionDistance KernelInceptionDistance "
    "MemorizationInformedFrechetInceptionDistance",
    "spectra": "ComplexScaleInvariantSignalNoiseRatio",
    "multiclass": "ClasswiseWrapper",
    "heads": "MultitaskWrapper",
}


def data_for(name):
    listed = [data for data, names in _DATA_BY_CLASS.items() if name in names.split()]
    by_prefix = [data for data in ("binary", "multilabel") if name.lower().startswith(data)]
    return [*listed, *by_prefix, _DATA_BY_PACKAGE[classes()[name].__module__.split(".")[1]]][0]


def make(name):
    cls, accuracy = classes()[name], classification.BinaryAccuracy()
    usual = {
        **dict.fromkeys(["num_classes", "num_labels"], CLASSES),
        **dict.fromkeys(["min_recall", "min_precision", "min_specificity", "min_sensitivity"], 0.5),
        **dict.fromkeys(["base_metric", "wrapped_metric", "metric_a"], accuracy),
        "task": "multiclass",
        "data_range": 1.0,
        "input_format": "index",
        "feature": Features(),
    }
    own = {
        "FBetaScore": {"beta": 2.0},
        "Fairness": {"num_groups": 2, "task": "all"},
        "GroupStatRates": {"num_groups": 2},
        "PanopticQuality": {"things": {0}, "stuffs": {1}},
        "CriticalSuccessIndex": {"threshold": 0.5},
        "MinkowskiDistance": {"p": 3},
        "LipVertexError": {"mouth_map": [0, 2]},
        "PermutationInvariantTraining": {"metric_func": signal_noise_ratio},
        "MultiScaleStructuralSimilarityIndexMeasure": {"betas": (0.4, 0.6), "data_range": 1.0},
        "KernelInceptionDistance": {"subsets": 3, "subset_size": 10},
        "InceptionScore": {"splits": 2},
        "ROUGEScore": {"rouge_keys": ("rouge1", "rougeL")},  # rougeLsum downloads from NLTK
        "ClasswiseWrapper": {"metric": classification.MulticlassAUROC(CLASSES, average=None)},
        "MultioutputWrapper": {"base_metric": regression.R2Score(), "num_outputs": 3},
        "MultitaskWrapper": {"task_metrics": {"age": regression.R2Score(), "sex": accuracy}},
        "LambdaInputTransformer": {"transform_pred": lambda logits: (logits - 1).sigmoid()},
        "CompositionalMetric": {"operator": torch.add, "metric_b": classification.BinaryAUROC()},
    }
    parameters = inspect.signature(cls.__new__ if "__new__" in vars(cls) else cls).parameters
    options = {key: value for key, value in usual.items() if key in parameters}
    if name == "SignalDistortionRatio":
        options["filter_length"] = 8
    for ending, more in own.items():
        options |= more if name.endswith(ending) else {}
    return cls(**options)
