"""What the random programs of `programs.py` are made of. The steps run among its names."""

# A step is statements. A and B are float32 [4, 32] values that the program has so far, and N picks a weight. Names
# that start with _ are the step's own. `new` joins the values. `coarse` may be rounded otherwise, so is only returned.
REWRITTEN = [
    "_x = A; new = m.linears[N](_x); new = m.linears[N](_x)",
    "_x = A; new = m.linears[0](_x); new = m.linears[1](_x); new = m.linears[3](_x)",
    "_x = A; new = m.linears[1](_x); _y = m.linears[2](_x); new = _y * m.linears[3](_x).sigmoid()",
    "_x = A; new = _x @ m.linears[N].weight.T; new = F.linear(_x[:], m.linears[N].weight); new = m.linears[N](_x)",
    "new = F.rms_norm(A, (32,), m.linears[N].bias, 1e-3)",
    "_x = A; _s = _x.square().mean(-1, keepdim=True); _r = torch.rsqrt(_s + 1e-3); new = _x * _r",
    "_s = A + B; new = F.rms_norm(_s, (32,), eps=1e-3); new = _s",
    "new = F.rms_norm(A, (32,), eps=1e-3); new = F.rms_norm(B, (32,), m.linears[N].bias, 1e-3)",
    "_x = A.double(); new = (_x * torch.rsqrt(_x.square().mean(-1, keepdim=True) + 1e-3)).float()",
    "_x = A.bfloat16(); coarse = F.rms_norm(_x.float(), (32,), eps=1e-3).bfloat16()",
    "_a, _b = A.chunk(2, -1); _l = _a * cos - _b * sin; _r = _b * cos + _a * sin; new = torch.cat([_l, _r], -1)",
    "_z = torch.view_as_complex(A.clone().unflatten(1, (16, 2))); new = torch.view_as_real(_z * turn).flatten(1)",
    "_z = torch.view_as_complex((A + 1).unflatten(1, (16, 2))); new = torch.view_as_real(_z * turn.conj()).flatten(1)",
    "_x = A; _y = B; _a, _b = _x[:, :16].clone(), _x[:, 16:].clone(); _y[:, :16] = _a * cos - _b * sin; "
    "_y[:, 16:] = _b * cos + _a * sin; new = _y",
    "_x = A; _n = _x.norm(dim=-1, keepdim=True); new = _x * torch.rsqrt(_n**2 / 32 + 1e-3)",
    "_k = cache[picks]; _g = cos[0, :1]; _s = torch.einsum('td,tkd->tk', A, _k) * _g; "
    "_p = (_s - _s.amax(-1, keepdim=True)).exp(); new = torch.einsum('tk,tkd->td', _p / _p.sum(-1, keepdim=True), _k)",
    "_s = torch.einsum('thd,sd->ths', A.unflatten(1, (8, 4)), cache[:, :4]); _t = _s > 0; "
    "_r = torch.where(_t, _s, 0.0); "
    "new = (_r * cos[:, :8, None]).sum(1).topk(4).values.repeat(1, 8)",
    "_m = (A.unflatten(1, (2, 4, 4)) + cos[0, :4]).softmax(-1); _m = _m / _m.sum(-2, keepdim=True); "
    "_m = _m / _m.sum(-1, keepdim=True); new = (_m / _m.sum(-2, keepdim=True)).flatten(1)",
    "cache[slots] = A",
    "_old = cache[slots]; cache[slots] = A + 1; new = _old",
    "_rows = cache.view(-1, 16); _rows[slots] = A[:, 16:] + 1",
    "cache.index_copy_(0, slots, A * 2)",
    "_row = F.rms_norm(A, (32,), eps=1e-3); paged.write(slots, _row); new = paged.read(slots, torch.float32)",
    "_k = torch.empty(4, 32); _k[:, :8] = A[:, :8]; _k[:, 8:] = B[:, 8:]; new = _k",
    "_w = dequantize(m.square, m.square_scales, None, 'fp8_block', torch.float32); new = F.linear(A, _w)",
    "_w = dequantize(m.wide, m.wide_scales, None, 'fp8_block', torch.float32); _y = F.linear(A.repeat(1, 16), _w); "
    "new = F.rms_norm(_y, (32,), eps=1e-3)",
    "_x = F.silu(A) * B; coarse = lossy(m, _x)",
    "_x = F.rms_norm(A, (32,), eps=1e-3); coarse = lossy(m, gathered(_x))",
    "_s = F.linear(A, m.router).sigmoid(); _e = (_s + m.choice).topk(2).indices; _w = _s.gather(1, _e); "
    "new = (_w / _w.sum(-1, keepdim=True)).repeat(1, 16) + _e[:, :1]",
    "_x = A; _g, _u = torch.einsum('td,tkid->tki', _x, m.gate_up[picks]).chunk(2, -1); _h = F.silu(_g) * _u; "
    "new = torch.einsum('tki,tkdi,tk->td', _h, m.down[picks], cos[:, :2])",
    "_x = A; _g, _u = torch.einsum('td,tkid->tki', _x, m.gate_up[picks]).chunk(2, -1); "
    "_y = torch.einsum('tki,tkdi,tk->td', F.silu(_g) * _u, m.down[picks], sin[:, :2]); "
    "_h = F.silu(F.linear(_x, m.linears[1].weight)) * F.linear(_x, m.linears[2].weight); "
    "new = _y + F.linear(_h, m.linears[0].weight)",
    "_x = (A * 300).half().float(); _g, _u = torch.einsum('td,tkid->tki', _x, m.gate_up[picks]).chunk(2, -1); "
    "coarse = torch.einsum('tki,tkdi,tk->td', F.silu(_g) * _u, m.down[picks], cos[:, :2] * 1e-5).half()",
    "_k = cache[picks]; _s = torch.einsum('td,tkd->tk', A, _k) * 0.2; "
    "new = torch.einsum('tk,tkd->td', _s.softmax(-1), _k)",
    "_k = cache[picks]; _w = m.heads.unflatten(0, (2, 32)); "
    "_q = torch.einsum('thn,hnc->thc', A.unflatten(1, (2, 16)), _w[:, :16]); "
    "_s = torch.einsum('thc,tkc->thk', _q, _k) * 0.2; _o = torch.einsum('thk,tkc->thc', _s.softmax(-1), _k); "
    "new = torch.einsum('thc,hvc->thv', _o, _w[:, 16:]).flatten(1)",
    "_k = cache[picks]; _w = m.heads.unflatten(0, (2, 32)); "
    "_q = torch.einsum('thn,hnc->thc', A.unflatten(1, (2, 16)), _w[:, :16]).contiguous(); _r = _q.tanh(); "
    "_s = torch.einsum('thc,tkc->thk', _r, _k); _g = B[:, :2, None].tanh(); _p = (_s * _g).softmax(-1); "
    "new = torch.einsum('thk,tkc->thc', _p, _k).sum(1)",
    "_t = A + B; _x = _t.tanh(); coarse = lossy(m, _x); new = _t",
    "_s = torch.einsum('thd,sd->ths', A.unflatten(1, (8, 4)), cache[:, :4]).relu(); "
    "new = (_s * cos[:, :8, None]).sum(1).topk(4).values.repeat(1, 8)",
    "_s = torch.einsum('thd,sd->ths', A.unflatten(1, (8, 4)), cache[:, :4]).relu(); "
    "_t = (_s * cos[:, :8, None]).sum(1); _e = _t.topk(4).indices; _m = torch.zeros(4, 12).scatter(1, _e, 1.0); "
    "new = (_m * _t).sum(1, keepdim=True).repeat(1, 32)",
    "_q = rotated(torch.stack([A, B], 1), cos, sin); _k = paged.read(paged.locate(table, requests), torch.float32); "
    "_s = (torch.einsum('thd,tsd->ths', _q, _k).relu() * sin[:, :2, None]).sum(1); "
    "coarse = paged.locate(table, requests, best(_s, slots[:, None])).sort().values",
    "_k = paged.read(paged.locate(table, requests), torch.float32); _q = torch.stack([A, B], 1); "
    "_s = (torch.einsum('thd,tsd->ths', _q, _k).relu() * sin[:, :2, None]).sum(1); "
    "_e = best(_s, slots[:, None]); exchange.replicated(_e, 0, 1, '0'); coarse = _e.sort().values",
    "_w = m.heads.unflatten(0, (2, 32)); _q = torch.einsum('thn,hnc->thc', A.unflatten(1, (2, 16)), _w[:, :16]); "
    "new = torch.einsum('thc,hvc->thv', causal(_q, paged, table, requests, slots), _w[:, 16:]).flatten(1)",
    "_x = (A + B).unflatten(1, (2, 16)); _y = _x.flatten(1); "
    "_r = torch.rsqrt(_y.square().mean(-1, keepdim=True) + 1e-3); "
    "_g = (F.linear(_y, m.router[:4]) * _r).unflatten(1, (2, 2)); "
    "new = (_g * m.choice[:2, None] + m.choice[2:].view(2, 2)).sigmoid().flatten(1).repeat(1, 8)",
    "_x = A.bfloat16(); _w = dequantize(m.square, m.square_scales, None, 'fp8_block', torch.bfloat16); "
    "coarse = F.linear(_x, _w); coarse = F.linear(_x, m.tall)",
    "_s = summed(A) + B; new = F.rms_norm(_s, (32,), m.linears[N].bias, 1e-3); new = _s",
    "_k = cache[:8].view(2, 1, 4, 32).expand(2, 2, 4, 32).reshape(4, 4, 32); _q = A[:, None]; "
    "_v = cache[4:12].view(2, 1, 4, 32).expand(2, 2, 4, 32).reshape(4, 4, 32); "
    "new = F.scaled_dot_product_attention(_q, _k, _v, cos[0, :4] > -0.5)[:, 0]",
    "new = exchange.dispatch(A, cos[:, :2], picks, 6, 0, 1, '0')[0]",
]
AROUND = [
    "new = A[:]",
    "new = A.reshape(-1).view(4, 32)",
    "new = A.unflatten(1, (2, 16)).transpose(1, 2).flatten(1)",
    "new = A.T.contiguous().T",
    "new = A.detach()",
    "new = A.data",
    "new = A.to(torch.float32).contiguous()",
    "new = A.clone()",
    "new = A - B",
    "new = A.mul_(-0.5)",
    "new = A.relu_()",
    "A[:, 2:5].add_(1)",
    "A.copy_(B * 2)",
    "_x = A; _x += B.flip(0)",
    "_x = A; _x += cache[4:8]",
    "_x = torch.zeros(6, 32); _x[:4] = cache[:4]; new = _x[1:5]",
    "torch.add(A.flip(1), 1, out=B)",
    "new = cache[2:6]",
    "new = cache[slots]",
    "cache.mul_(0.9)",
    "new = paged.read(slots, torch.float32)",
    "paged.write(slots, A + 1)",
    "m.linears[N].weight.mul_(-1)",
    "m.linears[N].bias.data.add_(1)",
    "F.batch_norm(B + 1, A[0], m.variance, training=True)",
    "new = torch.complex(A, B).conj().imag + 0",
    "turn.conj().mul_(1j)",
    "_x = A * 2; _y = _x[:]; _y.unsqueeze_(0); new = _x + _y[0]",
    "new = A + A[:0].sum()",
    "new = (A.double() / 3).float()",
    "new = torch.vmap(torch.tanh)(A)",
    *["OWN.mul_(0.5)"] * 6,  # a write to what a step has computed so far
    *["coarse = OWN + 0"] * 2,
]
UPDATES = [
    "pass",
    "weight.mul_(-2)",
    "weight.data.mul_(-2); refresh(m)",
    "weight.data = weight.data.flip(0)",
    "m.linears[n].weight = frozen(weight.flip(1))",
    "m.load_state_dict({name: p.flip(0) for name, p in m.named_parameters()})",
    "[alias.neg_() for alias in m.aliases]; refresh(m)",
    "m.aliases.append(weight.detach().T); weight.neg_()",
    "m.linears[n].share_memory(); weight.neg_()",
]
SHARING = [
    *["pass"] * 6,
    "args['v1'] = args['v0']",
    "args['v1'] = args['v0'].view(4, 32)",
    "args['v0'] = args['cache'][8:]",
    "args['v0'], args['v1'] = torch.cat([args['v0'], args['v1']], 1).chunk(2, 1)",
    "m.linears[1].weight.data = m.linears[0].weight.data",
    "m.linears[2].weight = m.linears[0].weight",
    "m.aliases += [layer.weight.detach()[1:] for layer in m.linears[:2]]",
    "m.aliases += [torch.from_numpy(a := exact(32, 32).numpy())]; m.linears[1].weight.data = torch.from_numpy(a)",
]
