package cli

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

type pipeDescriptor int

func watchPipe(out io.Writer) pipe {
	f, ok := out.(*os.File)
	if !ok {
		return nil
	}
	if info, err := f.Stat(); err != nil || info.Mode()&fs.ModeNamedPipe == 0 {
		return nil
	}
	return pipeDescriptor(f.Fd())
}

func (fd pipeDescriptor) unread() int {
	n, _ := unix.IoctlGetUint32(int(fd), unix.TIOCINQ) // FIONREAD, which every pipe has
	return int(n)
}

func (fd pipeDescriptor) leadsToParent() bool {
	own, err := os.Readlink(fmt.Sprintf("/proc/self/fd/%d", fd))
	parents, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", os.Getppid()))
	return err == nil && slices.ContainsFunc(parents, func(link string) bool {
		if target, _ := os.Readlink(link); target != own {
			return false
		}
		info, err := os.Lstat(link) // its mode is how the descriptor was opened
		return err == nil && info.Mode()&unix.S_IRUSR != 0
	})
}

func (fd pipeDescriptor) abandoned(wait time.Duration) bool {
	polled, timeout := []unix.PollFd{{Fd: int32(fd)}}, unix.NsecToTimespec(int64(wait))
	_, err := unix.Ppoll(polled, &timeout, nil)
	return err == nil && polled[0].Revents&unix.POLLERR != 0
}
