package rabbittest

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
)

// tether runs its arguments in the shell's place, beside a subshell that reads
// a pipe from this process. A line dismisses the subshell. The pipe's end means
// that this process is gone, and the subshell kills the program.
const tether = `exec 9<&0 </dev/null
(trap '' HUP INT TERM; read -r _ <&9 || kill -KILL $$) 3<&- 4>&- &
exec "$@" 9<&-`

// process is a program that cannot outlive this one.
type process struct {
	cmd      *exec.Cmd
	lifeline *os.File
}

// startProcess runs argv in dir, with its output appended to the file at
// logPath and with files as its descriptors from 3.
func startProcess(argv, env []string, dir, logPath string, files ...*os.File) (*process, error) {
	log, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command("sh", append([]string{"-c", tether, "rabbittest"}, argv...)...)
	cmd.Env, cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = env, dir, log, log, files
	return startTethered(cmd)
}

// startJanitor removes dir if this process ends first. It waits a moment, so
// that the programs that write there are dead.
func startJanitor(dir string) (*process, error) {
	const script = `trap '' HUP INT TERM; read -r _ || { sleep 1; rm -rf "$1"; }`
	return startTethered(exec.Command("sh", "-c", script, "rabbittest", dir))
}

func startTethered(cmd *exec.Cmd) (*process, error) {
	theirs, ours, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	cmd.Stdin = theirs
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, ours.Close())
	}
	return &process{cmd: cmd, lifeline: ours}, nil
}

// kill sends SIGKILL and waits. Errors here only say that it was dead already.
func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	_, _ = p.lifeline.WriteString("dismissed\n")
	_ = p.lifeline.Close()
	_ = p.cmd.Wait()
}

// Ports come from below the ephemeral range, where no outgoing connection can
// take one while its node is down.
const (
	firstPort = 20000
	blockSize = 32
	blocks    = 360
)

// portBlock is a run of free ports. Listening on the first keeps the block
// from every other user of this package.
type portBlock struct {
	claim net.Listener
	last  int
}

func claimPorts() (*portBlock, error) {
	var err error
	for _, block := range rand.Perm(blocks) {
		base := firstPort + block*blockSize
		var claim net.Listener
		if claim, err = net.Listen("tcp", loopback(base)); err != nil {
			continue
		}
		if err = checkFree(base+1, base+blockSize); err == nil {
			return &portBlock{claim: claim, last: base}, nil
		}
		_ = claim.Close()
	}
	return nil, fmt.Errorf("no free ports: %w", err)
}

func checkFree(from, to int) error {
	for port := from; port < to; port++ {
		listener, err := net.Listen("tcp", loopback(port))
		if err != nil {
			return err
		}
		_ = listener.Close()
	}
	return nil
}

func (b *portBlock) next() int {
	b.last++
	return b.last
}

func loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }
