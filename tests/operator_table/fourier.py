from operator_table import case, complexes

CASES = [
    case("xp.fft.fft(x)", complexes((2, 3))),
    case("xp.fft.fft(x, n=4, axis=0, norm='ortho')"),
    case("xp.fft.ifft(x, n=2)", complexes((2, 3))),
    case("xp.fft.ifft(x, norm='forward')", complexes((0, 3))),
    case("xp.fft.rfft(x)", (2, 4)),
    case("xp.fft.rfft(x, n=5, axis=0, norm='forward')", (3, 2)),
    case("xp.fft.irfft(x)", complexes((2, 3))),
    case("xp.fft.irfft(x, n=5, axis=0, norm='ortho')", complexes((4, 2))),
    case("xp.fft.hfft(x, n=5)", complexes((3,))),
    case("xp.fft.ihfft(x, norm='ortho')", (4,)),
    case("xp.fft.fftn(x)", complexes((2, 3))),
    case("xp.fft.ifftn(x, s=(2, -1), axes=(1, 0))", complexes((2, 3))),
    case("xp.fft.rfftn(x, s=(2, 3), axes=(2, 0))", (2, 1, 3)),
    case("xp.fft.irfftn(x, norm='forward')", complexes((3, 2))),
    case("xp.fft.ifft2(xp.fft.fft2(x) ** 2)"),
    case("xp.fft.irfft2(xp.fft.rfft2(x) ** 2, s=(2, 3))"),
    case("xp.fft.fftshift(x)"),
    case("xp.fft.ifftshift(x, axes=1)"),
    case("x * xp.astype(xp.fft.fftfreq(5, d=0.3), x.dtype)", (5,)),
    case("x * xp.astype(xp.fft.rfftfreq(4), x.dtype)", (3,)),
]
