import pytest


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """A folder with a small DINOv2 of random weights, as transformers saves one."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    config = transformers.Dinov2Config(**sizes, image_size=35, patch_size=7, num_labels=3)
    model = transformers.Dinov2ForImageClassification(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(path := tmp_path_factory.mktemp("dinov2"))
    return path
