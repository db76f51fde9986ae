import datetime
import os
import signal
import ssl
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from drawbar_api import names
from tests.agent.harness import python, wait_for


def certificate(folder, host):
    """The server's context, and what an agent needs to trust it."""
    key, name = ed25519.Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string(f"CN={host}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
    pem = serialization.Encoding.PEM
    public = builder.sign(key, None).public_bytes(pem)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "both.pem").write_bytes(public + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "both.pem")
    return context, {names.OPERATOR_CA_ENV: public.decode()}


def test_it_redials_over_tls_with_the_current_token(new_worker, tmp_path):
    context, trust = certificate(tmp_path, names.OPERATOR_TLS_NAME)
    worker = new_worker(tls=context, env=trust)
    wait_for(lambda: worker.reports)
    (worker.folder / "token").write_text("second")
    worker.hang_up()
    wait_for(lambda: worker.tokens == ["first", "second"])
    worker.process.terminate()
    worker.report(lambda report: report.terminating)


@pytest.mark.parametrize("fault", ["name", "issuer"])
def test_it_gives_its_token_to_no_other_server(new_worker, tmp_path, fault):
    context, trust = certificate(tmp_path, "other" if fault == "name" else names.OPERATOR_TLS_NAME)
    if fault == "issuer":
        trust = certificate(tmp_path, names.OPERATOR_TLS_NAME)[1]
    worker = new_worker(tls=context, env=trust)
    worker.printed("certificate verify failed")
    assert worker.tokens == []


def test_ranks_go_on_through_a_lost_line_and_garbage(worker):
    worker.start(python("until(lambda: os.path.exists('go'))", with_run=True))
    worker.hang_up()
    wait_for(lambda: len(worker.tokens) == 2 and worker.connection.fileno() >= 0)
    worker.connection.sendall(b"{nonsense\n")
    wait_for(lambda: len(worker.tokens) == 3)
    (worker.folder / "go").touch()
    assert worker.final().state == "Succeeded"
    assert worker.log.count("is process") == 1


def test_it_redials_an_operator_that_has_gone_quiet(new_worker):
    code = "import runpy, drawbar_api.wire as wire; wire.KEEPALIVE_SECONDS = 0.05\n"
    code += "runpy.run_module('drawbar.agent', None, '__main__')"
    worker = new_worker(start=("-c", code))
    wait_for(lambda: len(worker.tokens) >= 3)


def test_fast_steps_and_commits_are_reported_once_a_heartbeat_and_the_last_step_is_exact(worker):
    code = """
        attach()
        for step in range(1, 101):
            me.step(step); me.update(commit=wire.Commit(step, "p", 0)); time.sleep(0.005)
        me.flush(); os.kill(os.getpid(), 9)
    """
    began = time.monotonic()
    report = worker.run(python(code, with_run=True))
    assert (report.progress.step, report.commit.step) == (100, 100)
    assert len(worker.reports) <= 8 + time.monotonic() - began


def test_its_own_crash_goes_to_the_termination_log(new_worker, tmp_path):
    (tmp_path / "log").touch()
    code = f"""
import pathlib, runpy, drawbar.signs
drawbar.signs.TERMINATION_LOG = pathlib.Path({str(tmp_path / "log")!r})
runpy.run_module("drawbar.agent", None, "__main__")
"""
    worker = new_worker(start=("-c", code), env={names.OPERATOR_ENV: "nowhere"})
    assert worker.process.wait(30) == 70
    assert "must be host:port" in (tmp_path / "log").read_text()


def test_sigterm_needs_no_operator(worker):
    code = "attach(); me.step(1); until(lambda: me.orders.terminating); print('committed')"
    worker.start(python(code, with_run=True))
    worker.stepping()
    (worker.folder / "s").unlink()
    worker.hang_up()
    os.kill(worker.process.pid, signal.SIGTERM)
    assert worker.process.wait(30) == 143
    assert "committed" in worker.log
