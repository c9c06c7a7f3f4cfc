import numpy as np

from tests.support.cards import cards_of, pixels_of, png


def test_every_kind_of_image_is_visible(root):
    half = np.tile(np.arange(16) >= 8, (16, 1))
    black, white = np.zeros((16, 16, 4), np.uint8), np.full((16, 16, 4), 255, np.uint8)
    black[..., 3] = white[..., 3] = 255 * half
    hot = (1000 + 400 * half).astype(np.uint16)
    hot[0, 15] = 65535
    images = {
        "hot_pixel": png(hot),
        "sixteen_bits": png((1000 + 3000 * half).astype(np.uint16)),
        "one_bit": png(half),
        "zero_and_one": png(half.astype(np.uint8)),
        "black_on_clear": png(black),
        "white_on_clear": png(white),
        "image_of_bytes": half.astype(np.uint8),
        "image_of_bools": half[None],
        "image_of_floats": np.where(half, [[[2.5]]] * 3, np.where(np.eye(16), np.nan, -1)),
    }
    columns = {name: [one] for name, one in {**images, "damaged": png(half)[:40]}.items()}
    _, (card,) = cards_of(root, columns)
    fields = {one["name"]: one for one in card["fields"]}
    for name in images:
        grey = pixels_of(fields[name]["image"])[..., :3].mean(axis=2)
        assert abs(grey[half].mean() - grey[~half].mean()) > 100, name
    assert fields["damaged"]["text"] == "40 bytes"
