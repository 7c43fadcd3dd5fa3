import pathlib, subprocess
from h3_kiln.pipeline.pictures import images, outputs
def test_all():
    for p in sorted(pathlib.Path('/tmp/r2s/in').iterdir()):
        w=[]; ph=images.read(p,p.name,w.append); out=outputs.write(ph,'jpeg',warn=w.append)
        print(p.name,ph.size,ph.pixels.dtype,ph.srgb().mean((0,1)).round(),b'dc:rights' in out,[x[:60] for x in w])
        if p.name=='cam.jpg':
            open('/tmp/o.jpg','wb').write(out); print(subprocess.run('exiftool -validate -warning -a -LensModel -Subject /tmp/o.jpg',shell=True,capture_output=True,text=True).stdout)
