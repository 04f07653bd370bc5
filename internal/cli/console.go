package cli

import (
	"fmt"
	"io"
	"sync"
	"time"
)

const (
	progressAfter = 500 * time.Millisecond
	progressEvery = 100 * time.Millisecond
	eraseLine     = "\r\x1b[K"
)

// A console is standard error: notes, warnings, and below them on a terminal
// one line of progress. It is safe for concurrent use.
type console struct {
	stderr   io.Writer
	terminal bool
	quiet    bool

	mu            sync.Mutex
	showsProgress bool
}

// say writes one line, whatever text holds.
func (c *console) say(text string) { c.replaceProgress("ferry: "+escape(text)+"\n", false) }

func (c *console) notef(format string, args ...any) {
	if !c.quiet {
		c.say(fmt.Sprintf(format, args...))
	}
}

func (c *console) warnf(format string, args ...any) {
	c.say("warning: " + fmt.Sprintf(format, args...))
}

func (c *console) replaceProgress(text string, isProgress bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.showsProgress {
		text = eraseLine + text
	}
	c.showsProgress = isProgress
	_, _ = io.WriteString(c.stderr, text) // there is nowhere else to report it
}

// progress shows status, which another goroutine calls, from the moment that
// the work looks long until stop.
func (c *console) progress(status func() string) (stop func()) {
	if !c.terminal || c.quiet {
		return func() {}
	}
	start, done := time.Now(), make(chan struct{})
	var drawing sync.WaitGroup
	drawing.Go(func() {
		for pause := progressAfter; ; pause = progressEvery {
			select {
			case <-time.After(pause):
				// A line that wraps could not be erased.
				c.replaceProgress(fmt.Sprintf("%.64s (%v)", escape(status()), time.Since(start).Truncate(time.Second)), true)
			case <-done:
				c.replaceProgress("", false)
				return
			}
		}
	})
	return sync.OnceFunc(func() {
		close(done)
		drawing.Wait()
	})
}

// busy is progress for work that cannot be counted.
func (c *console) busy(doing string) (stop func()) {
	return c.progress(func() string { return doing })
}
